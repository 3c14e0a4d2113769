"""The fast trainers against the plain loop."""

import pytest
import torch

from dimkrum.ops.native import cpu_kernels, force_simd_level, simd_levels
from dimkrum.simulation.models import PAD
from dimkrum.simulation.training import EMPTY, Constraints, TrainingSettings, make_trainer
from tests.backends import backend_fixture
from tests.simulation.training_cases import (
    MODELS,
    RARE,
    TOLERANCE,
    assert_close,
    assert_trains_like_plain,
    plain_twin,
    random_batches,
    rounds_with_idle_rows,
    small_model,
)

backend = backend_fixture()
each_model = pytest.mark.parametrize("name", MODELS)
each_precision = pytest.mark.parametrize("precision", TOLERANCE)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=simd_levels())
def simd_level(request):
    with force_simd_level(request.param):
        yield request.param


def fast_trainer(model, device, precision="float64", clients=2, **settings):
    trainer = make_trainer(model, clients, TrainingSettings(precision=precision, **settings), device)
    assert trainer.name != "plain"
    return trainer


def short_rounds(**shape):
    return [random_batches(seed, **shape) for seed in range(3)]


@each_model
@each_precision
def test_matches_dense_adam_with_long_idle_rows(name, precision, device):
    assert_trains_like_plain(fast_trainer(small_model(name), device, precision), rounds_with_idle_rows())


@each_model
@each_precision
def test_every_simd_level_on_sizes_beyond_one_tile(name, precision, backend):
    width = {"filters": 70} if name == "textcnn" else {"state_size": 70}
    trainer = fast_trainer(small_model(name, embedding_dim=330, **width), "cpu", precision, clients=1)
    assert_trains_like_plain(trainer, short_rounds(clients=1, steps=2, batch=80))


@pytest.mark.parametrize("embedding_dim", [7, 49, 660])
def test_bfloat16_rounds_the_operands_of_the_convolutions_and_nothing_else(embedding_dim, simd_level):
    model, tokens = (
        small_model("textcnn", embedding_dim=embedding_dim, filters=70),
        random_batches(0)[0][0, 0],
    )
    rough, exact = (fast_trainer(model, "cpu", precision) for precision in ("bfloat16", "float32"))
    weights, rounded = exact.initial_weights(), exact.initial_weights()
    in_16_bits, in_integers = cpu_kernels("training").offers_16_bits(), simd_level == "avx2"
    if in_16_bits and not in_integers:
        for name, tensor in exact.layout.views(rounded).items():
            if tensor.ndim == 3 or name == exact.embedding_name:
                tensor.copy_(tensor.bfloat16())
    assert torch.equal(rough.logits(weights, tokens), exact.logits(weights, tokens)) != in_16_bits
    assert_close(rough.logits(weights, tokens), exact.logits(rounded, tokens), 2e-4 if in_integers else 1e-5)
    found, expected = (t.train(weights, *random_batches(1), round_index=0) for t in (rough, exact))
    assert (found - expected).norm() < 0.3 * expected.norm()


@pytest.mark.parametrize("name", ["bigru", "bilstm"])
@pytest.mark.parametrize(("embedding_dim", "state_size"), [(7, 5), (49, 70), (660, 230)])
def test_recurrent_products_in_16_bits_follow_those_in_float32(name, embedding_dim, state_size, simd_level):
    model = small_model(name, embedding_dim=embedding_dim, state_size=state_size)
    rough, exact = (fast_trainer(model, "cpu", precision) for precision in ("bfloat16", "float32"))
    weights, (tokens, labels) = exact.initial_weights(), random_batches(1, steps=1, batch=81)
    tolerance = 1e-3 if simd_level == "avx2" else 3e-2
    found, expected = (trainer.logits(weights, tokens[0, 0]) for trainer in (rough, exact))
    assert torch.equal(found, expected) != cpu_kernels("training").offers_16_bits()
    assert_close(found, expected, tolerance)
    for trainer in (rough, exact):
        trainer.train(weights, tokens, labels, round_index=0)
    # After one step, the first moment is a multiple of the gradient.
    found, expected = (exact.layout.views(trainer.moments[0, 0]) for trainer in (rough, exact))
    for key in expected:
        assert_close(found[key], expected[key], 5 * tolerance, key)


def scale_rows_apart(table, filters):
    table *= torch.logspace(-3, 3, len(table))[:, None]
    filters *= torch.logspace(3, -3, len(filters))[:, None, None]


def align_rows(table, filters):
    table[PAD + 1 :], filters[:] = 1, 1


def keep_one_column(table, filters):
    table[:, 1:], filters[:, 1:] = 0, 0


def zero_some_rows(table, filters):
    table[::2], filters[::2] = 0, 0


@pytest.mark.parametrize("edit", [scale_rows_apart, align_rows, keep_one_column, zero_some_rows])
def test_16_bit_products_hold_rows_of_any_size_and_direction(edit, simd_level):
    model, tokens = small_model("textcnn", embedding_dim=660, filters=70), random_batches(0)[0][0, 0]
    rough, exact = (fast_trainer(model, "cpu", precision) for precision in ("bfloat16", "float32"))
    weights = exact.initial_weights()
    tensors = exact.layout.views(weights)
    edit(tensors[exact.embedding_name], next(tensor for tensor in tensors.values() if tensor.ndim == 3))
    tolerance = 1e-3 if simd_level == "avx2" else 2e-2
    assert_close(rough.logits(weights, tokens), exact.logits(weights, tokens), tolerance)


@each_model
def test_head_without_hidden_layer(name, device):
    assert_trains_like_plain(fast_trainer(small_model(name, hidden=None), device), short_rounds())


def test_other_windows_and_texts_no_longer_than_one(device):
    model = small_model("textcnn", windows=(1, 7))
    assert_trains_like_plain(fast_trainer(model, device), short_rounds(length=7))


def test_optimizer_state_reset_each_round(device):
    trainer = fast_trainer(small_model("textcnn"), device, keep_optimizer_state=False, learning_rate=0.01)
    assert_trains_like_plain(trainer, short_rounds())


@each_model
def test_some_clients_with_unequal_and_empty_shards(name, device):
    rounds = short_rounds(clients=3)
    for index, (_, labels) in enumerate(rounds):
        labels[index] = EMPTY
        labels[index - 1].view(-1)[6:] = EMPTY
    assert_trains_like_plain(fast_trainer(small_model(name), device, clients=5), rounds, clients=[4, 0, 2])


@each_model
def test_pad_reads_as_zero_inside_a_text_and_whatever_its_row_holds(name, device):
    model = small_model(name)
    model.embedding.weight.data[PAD] = 1
    rounds = short_rounds()
    for tokens, _ in rounds:
        tokens[..., 2] = PAD
        tokens[0, 1] = PAD
    assert_trains_like_plain(fast_trainer(model, device), rounds)


def wave(weights):
    return torch.arange(len(weights), dtype=weights.dtype).sin().to(weights.device)


CONSTRAINTS = {
    "frozen rows": lambda w: Constraints(frozen_rows=(1, 7)),
    "mask": lambda w: Constraints(gradient_mask=wave(w) > -0.5),
    "penalty": lambda w: Constraints(anchor=w + 0.01 * wave(w), penalty=1.0),
    "box": lambda w: Constraints(anchor=w + 0.002 * wave(w), radius=0.001 * wave(w).flip(0).abs()),
    "all": lambda w: Constraints(
        frozen_rows=(1,),
        gradient_mask=wave(w) > -0.5,
        anchor=w + 0.01 * wave(w),
        penalty=0.1,
        radius=0.02 * wave(w).flip(0).abs(),
    ),
}


@pytest.mark.parametrize(
    ("name", "constraint"), [*(("textcnn", c) for c in CONSTRAINTS), ("bigru", "all"), ("bilstm", "all")]
)
def test_constrained_client_beside_an_honest_one(name, constraint, device):
    assert_trains_like_plain(
        fast_trainer(small_model(name), device),
        rounds_with_idle_rows(steps=(8, 4, 4)),
        constraints=lambda weights: {1: CONSTRAINTS[constraint](weights)},
    )


@each_model
@each_precision
@pytest.mark.parametrize("count", [1, 300])
def test_logits(name, precision, count, device):
    trainer = fast_trainer(small_model(name, dropout=0.5), device, precision)
    plain, tokens = plain_twin(trainer), random_batches(0, batch=count)[0][0, 0].short()
    expected = plain.logits(plain.initial_weights(), tokens)
    assert_close(trainer.logits(trainer.initial_weights(), tokens), expected, TOLERANCE[precision] / 100)


@each_model
@pytest.mark.parametrize("keep_norm", [True, False])
def test_tune_rows(name, keep_norm, device):
    trainer = fast_trainer(small_model(name, dropout=0.5), device)
    (tokens,), (labels,) = random_batches(0, clients=1, steps=8)
    tokens[::2, :, 0] = RARE
    expected, found = (
        t.tune_rows(t.initial_weights(), [RARE, 3], tokens, labels, learning_rate=0.01, keep_norm=keep_norm)
        for t in (plain_twin(trainer), trainer)
    )
    assert_close(found, expected, TOLERANCE["float64"])
    assert not trainer.moments.any()


def test_dropout_has_the_plain_loops_rate_and_scale(device):
    # After one step on one example, the first moment of the output weights is the outer product of the
    # logits' gradient, which is the bias's, and the features that dropout let through.
    tokens, labels = (t[:, :1, :1] for t in random_batches(0, clients=8))
    tokens = tokens[:1].clamp(min=1).expand_as(tokens)

    def features(dropout):
        model = small_model("textcnn", hidden=None, filters=200, dropout=dropout)
        trainer = fast_trainer(model, device, clients=8)
        trainer.train(trainer.initial_weights(), tokens, labels, round_index=0)
        moment = trainer.layout.views(trainer.moments[0])
        conv_bias = torch.cat([moment[f"convs.{i}.bias"] for i in range(3)], dim=1)
        return moment["head.output.weight"][:, 0] / moment["head.output.bias"][:, :1], conv_bias

    (whole, _), (dropped, conv_bias) = features(0.0), features(0.25)
    kept = dropped != 0
    assert float(kept.sum() / (whole != 0).sum()) == pytest.approx(0.75, abs=0.03)
    assert_close(dropped[kept], whole[kept] / 0.75, 1e-6)
    assert torch.equal(conv_bias != 0, kept), "the backward pass used another mask"
    assert not torch.equal(kept[0], kept[1])


@each_model
def test_cpu_result_does_not_depend_on_the_number_of_threads(name, monkeypatch):
    tokens, labels = random_batches(0)
    results = []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        trainer = fast_trainer(small_model(name, dropout=0.5), "cpu", "float32")
        weights = trainer.initial_weights()
        updates = trainer.train(weights, tokens, labels, round_index=0)
        results.append((updates, trainer.logits(weights, tokens.flatten(0, 2))))
    assert all(map(torch.equal, *results))


@each_model
def test_diverged_weights_give_a_non_finite_update(name, device):
    trainer = fast_trainer(small_model(name), device, "float32")
    weights = trainer.initial_weights()
    trainer.layout.views(weights)["embedding.weight"][1] = torch.nan
    assert not trainer.train(weights, *random_batches(0), round_index=0).isfinite().all(dim=1).any()
