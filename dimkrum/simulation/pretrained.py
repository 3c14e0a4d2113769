"""A pretrained transformer as a classifier of texts, with LoRA or with all its weights trained."""

import heapq
import inspect
import warnings
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from dimkrum.errors import SetupError
from dimkrum.extras import require
from dimkrum.simulation.data.subwords import SubwordTokenizer, loading
from dimkrum.simulation.memory import check_fits
from dimkrum.simulation.models import text_lengths

# Kinds of model that take positions and a mask as given, so that texts can share a row. Each is tested.
PACKED_ENCODERS = ("bert", "distilbert", "electra", "roberta", "xlm-roberta")
PACKED_DECODERS = ("gpt2", "llama", "qwen2")
ROW_TOKENS = 64  # longer rows waste attention on other texts, and shorter ones are hard to fill evenly
HOST_TEXTS = 32  # to score at a time on a CPU, so that their activations stay in its cache


class PretrainedClassifier(nn.Module):
    """The mean of the backbone's last states over a text, normalised, and then one new linear layer.

    It takes (batch, length) ids from `tokenizer`. Short texts are packed side by side, so little work is
    spent on padding.

    Args:
        lora_rank: 0 trains every weight. Otherwise the backbone is frozen, and adapters are trained.
        lora_targets: The layers that get adapters. By default peft's choice, mostly query and value.
        backbone_dropout: Train with the dropout that the backbone came with.
    """

    def __init__(
        self,
        tokenizer: SubwordTokenizer,
        num_classes: int,
        *,
        lora_rank: int = 8,
        lora_alpha: float = 16.0,
        lora_targets: Sequence[str] = (),
        backbone_dropout: bool = False,
    ) -> None:
        super().__init__()
        self.num_classes, self.backbone_dropout = num_classes, backbone_dropout
        self.pad, self.prefix, self.suffix = tokenizer.pad, tokenizer.prefix, tokenizer.suffix
        self.backbone = _load_backbone(tokenizer.source)
        if lora_rank:
            _add_adapters(self.backbone, lora_rank, lora_alpha, lora_targets)
        config = self.backbone.config
        self.is_decoder = config.model_type in PACKED_DECODERS or getattr(config, "is_decoder", False)
        self.packs = config.model_type in PACKED_ENCODERS + PACKED_DECODERS
        self.first_position = tokenizer.first_position
        self.head = nn.Linear(config.hidden_size, num_classes)
        nn.init.normal_(self.head.weight, std=0.02)
        nn.init.zeros_(self.head.bias)

    def get_input_embeddings(self) -> nn.Module:
        return self.backbone.get_input_embeddings()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.train(mode and self.backbone_dropout)
        return self

    def forward(self, tokens: Tensor) -> Tensor:
        if not self.training and tokens.is_cpu and len(tokens) > HOST_TEXTS:
            return torch.cat([self(part) for part in tokens.split(HOST_TEXTS)])
        ids, is_token = self.frame(tokens)
        if self.packs:
            states = self._packed_states(ids, is_token)
        else:
            states = self.backbone(input_ids=ids, attention_mask=is_token.long())[0][is_token]
        texts = is_token.nonzero()[:, 0]
        # A product, since a GPU adds by index in no fixed order. The norm makes the sum as good as the mean.
        sums = (texts == torch.arange(len(ids), device=ids.device)[:, None]).to(states) @ states
        return self.head(nn.functional.layer_norm(sums, sums.shape[1:]))

    def frame(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The texts between their special tokens, padded to the longest, and where they have tokens."""
        lengths = text_lengths(tokens, self.pad)
        if not self.prefix and not self.suffix:
            lengths = lengths.clamp(min=1)
        count, longest = len(tokens), int(lengths.max())
        prefix, suffix = (tokens.new_tensor(part).expand(count, -1) for part in (self.prefix, self.suffix))
        ids = torch.cat([prefix, tokens[:, :longest], torch.full_like(suffix, self.pad)], dim=1)
        places, ends = torch.arange(ids.shape[1], device=ids.device), lengths[:, None] + len(self.prefix)
        ids.scatter_(1, ends + places[: len(self.suffix)], suffix)
        return ids, places < ends + len(self.suffix)

    def _packed_states(self, ids: Tensor, is_token: Tensor) -> Tensor:
        """(tokens, width), in the order of the texts. Each token attends to its own text alone."""
        texts, positions = is_token.nonzero().unbind(1)
        starts, shape = _pack(is_token.sum(1).tolist())
        slots = ids.new_tensor(starts)[texts] + positions

        def packed(values: Tensor, empty: int) -> Tensor:
            return ids.new_full(shape, empty).put_(slots, values)

        owners = packed(texts, -1)
        attends = owners[:, None, :, None] == owners[:, None, None, :]
        dtype = self.head.weight.dtype
        mask = torch.full_like(attends, torch.finfo(dtype).min, dtype=dtype)
        states = self.backbone(
            input_ids=packed(ids[is_token], self.pad),
            position_ids=packed(positions, 0) + self.first_position,
            attention_mask=mask.masked_fill_(attends.tril() if self.is_decoder else attends, 0),
        )[0]
        return states.flatten(0, 1).index_select(0, slots)


def _pack(lengths: list[int]) -> tuple[list[int], tuple[int, int]]:
    """Where each text starts in a matrix, and its shape. The longest goes first, to the emptiest row."""
    count = -(-sum(lengths) // max(ROW_TOKENS, *lengths))
    rows = [(0, row) for row in range(count)]
    places = {}
    for text in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        filled, row = places[text] = rows[0]
        heapq.heapreplace(rows, (filled + lengths[text], row))
    width = max(rows)[0]
    return [row * width + column for _, (column, row) in sorted(places.items())], (count, width)


def _load_backbone(source: str) -> Any:
    with loading(source) as transformers:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        with torch.device("meta"):
            needed = 4 * transformers.AutoModel.from_config(config, trust_remote_code=False).num_parameters()
        check_fits(needed, torch.device("cpu"), "Its weights, in float32, need", "Use a smaller model.")
        model, found = transformers.AutoModel.from_pretrained(
            source,
            dtype=torch.float32,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # its own error points to a report that `loading` hides
        )
    if found["mismatched_keys"]:
        raise SetupError(f"The weights of {source} do not have the sizes that its config.json gives.")
    if missing := sorted(key for key in found["missing_keys"] if not key.startswith(("pooler", "decoder"))):
        raise SetupError(f"{source} lacks weights, such as {missing[0]}, which would start at random.")
    if model.config.is_encoder_decoder:
        model = model.get_encoder()
    if "add_pooling_layer" in inspect.signature(type(model)).parameters:
        model.pooler = None
    model.config.use_cache = False
    return model


def _add_adapters(backbone: Any, rank: int, alpha: float, targets: Sequence[str]) -> None:
    peft = require("peft", "pretrained")
    layers = [f".{name}" for name, _ in backbone.named_modules()]
    for target in targets:  # peft is content if any one of them matches
        if not any(layer.endswith(f".{target}") for layer in layers):
            own = (name for name, p in backbone.named_parameters() if p.ndim > 1 and name.endswith(".weight"))
            choices = ", ".join(dict.fromkeys(name.split(".")[-2] for name in own))
            raise SetupError(
                f"lora_targets do not suit the model: it has no layer {target!r}, only {choices}."
            )
    usual = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(backbone.config.model_type)
    config = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=list(targets) or usual or "all-linear")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right for GPT-2, and says so
            peft.inject_adapter_in_model(config, backbone)
    except ValueError as error:
        raise SetupError(f"lora_targets do not suit the model: {error}") from None
