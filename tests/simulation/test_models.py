import pytest
import torch
from torch import nn

from dimkrum.simulation.models import PAD, BiGRU, BiLSTM, MnistCNN, TextCNN, text_lengths
from tests.simulation.training_cases import MODELS, random_batches, small_model


@pytest.mark.parametrize(
    ("model_type", "options", "size"),
    [
        (TextCNN, {}, 8_500_070),
        (TextCNN, {"hidden": None}, 8_424_506),
        (BiGRU, {}, 8_409_190),
        (BiLSTM, {}, 8_694_886),
        (MnistCNN, {}, 81_194),
    ],
)
def test_default_sizes(model_type, options, size):
    assert sum(parameter.numel() for parameter in model_type(**options).parameters()) == size


def test_embedding_starts_small_with_a_zero_pad_row():
    table = TextCNN(2000, filters=1).embedding.weight.detach()
    assert table[1:].std() == pytest.approx(0.1, rel=0.02)
    assert not table[PAD].any()


def test_text_lengths_end_at_the_last_token():
    assert text_lengths(torch.tensor([[0, 0, 0], [4, 0, 0], [0, 4, 0], [4, 4, 4]])).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("name", MODELS)
def test_noise_on_the_pad_row_changes_nothing(name):
    model, tokens = small_model(name), random_batches(0)[0].flatten(0, 2)
    before = model(tokens)
    model.embedding.weight.data[PAD] = 3
    assert torch.equal(model(tokens), before)


@pytest.mark.parametrize(("name", "enough"), [("textcnn", 5), ("bigru", 0), ("bilstm", 0)])
def test_further_padding_changes_nothing(name, enough):
    model, tokens = small_model(name), random_batches(0)[0].flatten(0, 2)
    short, long = (model(nn.functional.pad(tokens, (0, extra), value=PAD)) for extra in (enough, 50))
    torch.testing.assert_close(short, long)


def test_mnist_logits():
    assert MnistCNN()(torch.zeros(3, 1, 32, 32)).shape == (3, 10)
