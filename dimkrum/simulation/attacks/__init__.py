"""Attacks, and their names in configs."""

from dimkrum.simulation.attacks import adaptive, byzantine, evasive, layerwise, text
from dimkrum.simulation.attacks.base import Attack, Backdoor, Probe, RoundContext, Scene

__all__ = ["ATTACKS", "Attack", "Backdoor", "Probe", "RoundContext", "Scene"]

ATTACKS: dict[str, type[Attack]] = {
    "none": Attack,
    "ep": text.EmbeddingPoisoning,
    **adaptive.DATA_BACKDOORS,
    "frozen-embedding": adaptive.FrozenEmbedding,
    "weight-penalty": adaptive.WeightPenalty,
    "awp": adaptive.DimensionwiseAWP,
    "model-replacement": adaptive.ModelReplacement,
    "neurotoxin": adaptive.Neurotoxin,
    "sdba": layerwise.SDBA,
    "layer-critical": layerwise.LayerCritical,
    "constrain-and-scale": layerwise.ConstrainAndScale,
    "decoys": evasive.Decoys,
    "long-trigger": evasive.LongTrigger,
    "changing-trigger": evasive.ChangingTrigger,
    "score-penalty": evasive.ScorePenalty,
    "alie": byzantine.ALIE,
    "ipm": byzantine.IPM,
    "min-max": byzantine.MinMax,
    "min-sum": byzantine.MinSum,
    "sign-flip": byzantine.SignFlip,
}
