"""The paper's models, as ordinary modules. They define what the fast trainers must compute.

Text models take (batch, length) token ids, padded on the right with `PAD`, and return logits.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence

PAD = 0


def text_lengths(tokens: Tensor, pad: int = PAD) -> Tensor:
    """The length of each text: up to and including its last token that is not `pad`."""
    positions = torch.arange(1, tokens.shape[-1] + 1, device=tokens.device, dtype=torch.int32)
    return ((tokens != pad) * positions).amax(dim=-1)


class WordEmbedding(nn.Embedding):
    """An embedding that reads `PAD` as zeros, also after a rule has added noise to that row."""

    def __init__(self, vocab_size: int, embedding_dim: int, std: float) -> None:
        super().__init__(vocab_size, embedding_dim, padding_idx=PAD)
        with torch.no_grad():
            self.weight.mul_(std)

    def forward(self, tokens: Tensor) -> Tensor:
        return super().forward(tokens) * (tokens != PAD).unsqueeze(-1)


def _head(num_features: int, hidden: int | None, num_classes: int, dropout: float) -> nn.Sequential:
    layers: OrderedDict[str, nn.Module] = OrderedDict(dropout=nn.Dropout(dropout))
    if hidden:
        layers.update(hidden=nn.Linear(num_features, hidden), relu=nn.ReLU())
    layers.update(output=nn.Linear(hidden or num_features, num_classes))
    return nn.Sequential(layers)


class TextCNN(nn.Module):
    """Kim's (2014) CNN. The defaults are the paper's size: 8,500,070 parameters.

    Windows run over the whole padded length. `hidden=None` leaves out the head's hidden layer.
    """

    def __init__(
        self,
        vocab_size: int = 25_002,
        num_classes: int = 2,
        *,
        embedding_dim: int = 300,
        filters: int = 256,
        windows: Sequence[int] = (3, 4, 5),
        hidden: int | None = 100,
        dropout: float = 0.5,
        embedding_std: float = 0.1,
    ) -> None:
        super().__init__()
        self.filters, self.windows = filters, tuple(windows)
        self.hidden, self.num_classes, self.dropout = hidden, num_classes, dropout
        self.embedding = WordEmbedding(vocab_size, embedding_dim, embedding_std)
        self.convs = nn.ModuleList(nn.Conv1d(embedding_dim, filters, window) for window in windows)
        self.head = _head(filters * len(windows), hidden, num_classes, dropout)
        self.as_built = _structure(self)

    def forward(self, tokens: Tensor) -> Tensor:
        embedded = self.embedding(tokens).transpose(1, 2)
        pooled = [conv(embedded).max(dim=2).values for conv in self.convs]
        return self.head(torch.cat(pooled, dim=1).relu())


class BiRNN(nn.Module):
    """One bidirectional recurrent layer, classified from the final state of each direction.

    Padding is never read, except that an empty text counts as one `PAD`.
    """

    layer_type: type[nn.GRU] | type[nn.LSTM]

    def __init__(
        self,
        vocab_size: int = 25_002,
        num_classes: int = 2,
        *,
        embedding_dim: int = 300,
        state_size: int = 256,
        hidden: int | None = 100,
        dropout: float = 0.5,
        embedding_std: float = 0.1,
    ) -> None:
        super().__init__()
        self.state_size = state_size
        self.hidden, self.num_classes, self.dropout = hidden, num_classes, dropout
        self.embedding = WordEmbedding(vocab_size, embedding_dim, embedding_std)
        self.rnn = self.layer_type(embedding_dim, state_size, batch_first=True, bidirectional=True)
        self.head = _head(2 * state_size, hidden, num_classes, dropout)
        self.as_built = _structure(self)

    def forward(self, tokens: Tensor) -> Tensor:
        lengths = text_lengths(tokens).clamp(min=1).cpu()
        packed = pack_padded_sequence(self.embedding(tokens), lengths, batch_first=True, enforce_sorted=False)
        _, state = self.rnn(packed)
        forward, backward = state[0] if isinstance(state, tuple) else state  # an LSTM also returns its cells
        return self.head(torch.cat([forward, backward], dim=1))


class BiGRU(BiRNN):
    layer_type = nn.GRU


class BiLSTM(BiRNN):
    layer_type = nn.LSTM


class MnistCNN(nn.Module):
    """The image model of Figure 1, for (batch, 1, 32, 32) inputs: 81,194 parameters."""

    def __init__(self, num_classes: int = 10) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.conv1 = nn.Conv2d(1, 6, 3)
        self.conv2 = nn.Conv2d(6, 16, 3)
        self.fc1 = nn.Linear(16 * 6 * 6, 120)
        self.fc2 = nn.Linear(120, 84)
        self.fc3 = nn.Linear(84, num_classes)
        self.as_built = _structure(self)

    def forward(self, images: Tensor) -> Tensor:
        features = nn.functional.max_pool2d(self.conv1(images), 2).relu()
        features = nn.functional.max_pool2d(self.conv2(features), 2).relu().flatten(1)
        return self.fc3(self.fc2(self.fc1(features).relu()).relu())


def table_name(model: nn.Module) -> str | None:
    """Of the word embeddings: those that `get_input_embeddings` gives, or else the first `nn.Embedding`."""
    own = model.get_input_embeddings() if hasattr(model, "get_input_embeddings") else None  # type: ignore[operator]
    tables = (name for name, m in model.named_modules() if isinstance(m, nn.Embedding) and own in (None, m))
    return next((f"{name}.weight" for name in tables), None)


def turn_off_dropout(model: nn.Module) -> None:
    """As `eval`, but gradients can still be taken: cuDNN's RNNs have no backward in eval mode."""
    for module in model.modules():
        module.training = isinstance(module, nn.RNNBase)


def loss_of(model: nn.Module) -> Callable[[Tensor, Tensor], Tensor]:
    """Of a batch's logits and labels: the model's method `training_loss`, or the mean cross-entropy."""
    return getattr(model, "training_loss", nn.functional.cross_entropy)


def is_stock(model: nn.Module) -> bool:
    """Whether `model` is one of the above with only its weights changed, which fast trainers rely on."""
    return (
        type(model) in (TextCNN, BiGRU, BiLSTM, MnistCNN)
        and _structure(model) == model.as_built
        and not hasattr(model, "training_loss")
        and all(parameter.requires_grad for parameter in model.parameters())
        and not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    )


def _structure(model: nn.Module) -> str:
    sizes = ("filters", "windows", "state_size", "hidden", "num_classes", "dropout")
    shapes = [tensor.shape for tensor in (*model.parameters(), *model.buffers())]
    return repr((model, shapes, [getattr(model, name, None) for name in sizes]))
