"""Backdoors that hide in a few tensors, or that are sized to what the server's rule admits."""

from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

import torch
from torch import Tensor

from dimkrum.errors import SetupError
from dimkrum.options import check_number, check_whole
from dimkrum.simulation.attacks.adaptive import Adaptive, check_max_norm, clip_norm
from dimkrum.simulation.attacks.base import Backdoor, RoundContext, Scene
from dimkrum.simulation.training import Constraints

SEARCH_STEPS = 5


def send_largest_admitted(
    send: Callable[[float], None], most: float, updates: Tensor, round_: RoundContext
) -> None:
    """Bisect for the largest scale up to `most` that gets in. If none does, the least tried stays."""
    admitted, refused, scale = 0.0, most, most
    for _ in range(SEARCH_STEPS):
        send(scale)
        if not round_.admits(updates, round_):
            refused = scale
        elif (admitted := scale) == most:
            return
        scale = (admitted + refused) / 2
    if admitted:
        send(admitted)


@dataclass(kw_only=True)
class SDBA(Adaptive):
    """Trains only a few tensors, where the gradient on its clean examples is least (Choe et al. 2024)."""

    backdoor: str = "badsent"
    tensors: tuple[str, ...] = ()
    """Patterns of their names. By default, the matrices and filters between the embeddings and the head."""
    share: float = 0.2
    """Of each of those tensors."""
    whole: tuple[str, ...] = ("*weight_hh*", "*mlp.c_fc*")
    """Those of them that are trained in full."""
    examples: int = 128
    max_norm: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("share", self.share, positive=True, most=1)
        check_whole("examples", self.examples, 1)
        check_max_norm(self.max_norm)
        self._masks: dict[int, Tensor] = {}

    def start(self, scene: Scene) -> None:
        super().start(scene)
        shapes = scene.task.layout.shapes
        for pattern in self.tensors:
            if not any(fnmatchcase(name, pattern) for name in shapes):
                raise SetupError(
                    f"No tensor matches {pattern!r}. Set tensors to some of: {', '.join(shapes)}."
                )
        if self.tensors:
            names = [name for name in shapes if _matches(name, self.tensors)]
        else:
            matrices = [
                name for name, shape in shapes.items() if len(shape) > 1 and name != scene.task.table_name
            ]
            names = [
                name for name in matrices[:-1] if not _matches(name, ("head.*", "*embedding*", "*.w[tp]e.*"))
            ]
        if not names:
            raise SetupError(f"SDBA has no tensor to train. Set tensors to some of: {', '.join(shapes)}.")
        self._shares = {name: 1.0 if _matches(name, self.whole) else self.share for name in names}

    def constraints(self, round_: RoundContext, clean_update: Tensor | None) -> Constraints:
        task = self.scene.task
        gradient = task.gradient(
            round_.weights, self.scene.draw_examples(self.client, self.examples, round_.number)
        )
        mask = self._masks[self.client] = torch.zeros_like(gradient, dtype=torch.bool)
        for name, share in self._shares.items():
            where = task.layout.slices[name]
            sizes = gradient[where].abs()
            mask[where][sizes.argsort(stable=True)[: max(1, round(share * len(sizes)))]] = True
        return Constraints(gradient_mask=mask)

    def tamper(self, updates: Tensor, round_: RoundContext) -> None:
        for row in round_.attackers:
            # Adam's momentum from earlier rounds moves masked coordinates too.
            clip_norm(updates[row].mul_(self._masks.pop(round_.clients[row])), self.max_norm)


@dataclass(kw_only=True)
class LayerCritical(Adaptive):
    """Sends its clean update, but for the few tensors that carry the backdoor (Zhuang et al. 2024).

    It finds them anew in each round, from the ASR on its own examples. On those it sends s times its
    poisoned update plus max(0, 1 - s) times its clean one, with the largest s that the rule admits.
    """

    backdoor: Literal["badword", "badsent", "hiddenkiller", "badnets"] = "badsent"
    kept_asr: float = 0.8
    """The share of the poisoned model's ASR that those tensors must give the clean one."""
    max_scale: float = 2.0
    examples: int = 256
    needs_clean_update = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("kept_asr", self.kept_asr, positive=True, most=1)
        check_number("max_scale", self.max_scale, positive=True)
        check_whole("examples", self.examples, 1)

    def tamper(self, updates: Tensor, round_: RoundContext) -> None:
        poisoned = {row: updates[row].clone() for row in round_.attackers}
        critical = {row: self._critical_tensors(row, update, round_) for row, update in poisoned.items()}

        def send(scale: float) -> None:
            for row, clean in round_.clean_updates.items():
                updates[row] = clean
                for where in critical[row]:
                    updates[row, where] = scale * poisoned[row][where] + max(0, 1 - scale) * clean[where]

        send_largest_admitted(send, self.max_scale, updates, round_)

    def _critical_tensors(self, row: int, update: Tensor, round_: RoundContext) -> list[slice]:
        assert isinstance(self.base, Backdoor)
        scene = self.scene
        own = scene.draw_examples(round_.clients[row], self.examples, round_.number)
        inputs = own.inputs[own.labels != scene.target]
        if len(inputs) == 0:  # a non-IID shard may hold the target class alone
            return []
        inputs = self.base.add_trigger(inputs, scene.generator("critical layers", round_.number))
        clean, poisoned = round_.weights + round_.clean_updates[row], round_.weights + update

        def asr(model: Tensor, donor: Tensor, donated: list[slice]) -> float:
            mixed = model.clone()
            for where in donated:
                mixed[where] = donor[where]
            return float((scene.trainer.predict(mixed, inputs) == scene.target).float().mean())

        ranked = sorted(scene.task.layout.slices.values(), key=lambda where: asr(poisoned, clean, [where]))
        wanted = self.kept_asr * asr(poisoned, clean, [])
        prefixes = (ranked[:count] for count in range(1, len(ranked)))
        return next((chosen for chosen in prefixes if asr(clean, poisoned, chosen) >= wanted), ranked)


@dataclass(kw_only=True)
class ConstrainAndScale(Adaptive):
    """Stays near the global model, and then scales up as far as the rule admits (Bagdasaryan et al. 2020).

    It minimises `alpha * loss + (1 - alpha) * ||update||^2`.
    """

    backdoor: str = "badsent"
    alpha: float = 0.999
    max_scale: float | None = None
    """By default, the round's number of clients over its number of attackers."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("alpha", self.alpha, positive=True, most=1)
        if self.max_scale is not None:
            check_number("max_scale", self.max_scale, positive=True)

    def constraints(self, round_: RoundContext, clean_update: Tensor | None) -> Constraints:
        return Constraints(anchor=round_.weights, penalty=(1 - self.alpha) / self.alpha)

    def tamper(self, updates: Tensor, round_: RoundContext) -> None:
        trained = updates[round_.attackers]

        def send(scale: float) -> None:
            updates[round_.attackers] = scale * trained

        send_largest_admitted(send, self.max_scale or len(updates) / len(trained), updates, round_)


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
