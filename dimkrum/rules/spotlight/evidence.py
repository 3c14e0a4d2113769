"""From each client's power and movement along each word, to the evidence that the word is a trigger.

A small or one-class shard is loud on many words, so a word counts only by how far it stands above its own
client's crowd of other words. That is judged from three sides, and the strongest view counts.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dimkrum import ops

CROWD = 30  # the rank of the word that stands for a client's crowd
COMMON_CROWD = 10  # the same among the common words
COMMON_SHARE, FEWEST_COMMON = 0.1, 1000  # the words that the median client moves furthest
KEPT = 32  # words of each client
# These three are lengths of a change to a row, as multiples of the crowd's.
MOST_MOVED = 1.2  # longer ones are for the table's own view
ORDINARY_USE, TELLING_USE = 0.5, 1.1


class Scale(NamedTuple):
    """Multiples of the crowd. They come from TextCNN on SST-2, AG News and IMDB, with seeds under 200."""

    alarm: float
    usual: float  # if the median client's top word passes this, the alarm rises in proportion


BOTH, READERS, TABLE = Scale(8.8, 3.5), Scale(3.3, 1.7), Scale(2.6, 1.5)


class Evidence(NamedTuple):
    """(n, KEPT) each, for each client's strongest words."""

    rows: Tensor
    values: Tensor  # 0 within the crowd, and 1 at the alarm level
    is_in_table: Tensor  # whether it rests on the word's own row alone

    def by_client(self) -> list[dict[int, float]]:
        """Row of the table -> evidence, strongest first."""
        pairs = zip(self.rows.tolist(), self.values.tolist(), strict=True)
        return [dict(zip(*own, strict=True)) for own in pairs]


def word_evidence(log_powers: Tensor, row_norms: Tensor | None) -> Evidence:
    """Both arguments are (n, words). `row_norms` is None if clients do not train the table."""
    powers = (log_powers - log_powers.nanmean(1, keepdim=True)).nan_to_num_(0, 0, 0)
    tuned = powers.sub_(_median(powers)).clamp_(min=0)
    lengths = torch.zeros_like(tuned) if row_norms is None else _over(row_norms, row_norms, CROWD).to(tuned)
    use = _median(lengths)  # near 0 for a rare word, which most clients leave alone

    # Training on a trigger moves its row and tunes the readers to it. This view hears the quietest attackers.
    both = (lengths - use / 2).clamp_(0, MOST_MOVED).mul_(tuned)
    # A skewed shard is loud on the telling words of its class, which all clients move far.
    doubt = ((TELLING_USE - use) / (TELLING_USE - ORDINARY_USE)).clamp_(0, 1)
    evidence = _graded(_over(both, both, CROWD).mul_(doubt), BOTH)

    # An attacker may leave the row alone, or raise its crowd with rare decoys. This view depends on neither.
    count = max(int(COMMON_SHARE * len(use)), min(FEWEST_COMMON, len(use) // 2), 1)
    is_common = use >= use.topk(count).values[-1]
    rare = _over(tuned, tuned * is_common, COMMON_CROWD).mul_(1 - 2 * use)
    evidence = torch.maximum(evidence, _graded(rare, READERS))

    # Embedding poisoning moves the row and nothing else.
    in_table = _graded(lengths.sub_(use).mul_(doubt), TABLE)
    values, rows = torch.maximum(evidence, in_table).topk(min(KEPT, len(use)))
    return Evidence(rows, values, in_table.gather(1, rows) > evidence.gather(1, rows))


def lasting_evidence(log_powers: Tensor, row_norms: Tensor | None) -> Evidence:
    """The same for sums over rounds, in which chance has cancelled.

    An honest client may insist on one word, but the words of a phrase stand out together. So each word also
    gets the second strongest's evidence, up to its own. That needs the table's movement to narrow the field.
    """
    evidence = word_evidence(log_powers, row_norms)
    if row_norms is not None:
        values = evidence.values
        values.add_(torch.minimum(values, values[:, :2].amin(1, keepdim=True)))
    return evidence


def _over(values: Tensor, crowd: Tensor, rank: int) -> Tensor:
    """`values` as multiples of each client's `rank`-th largest in `crowd`, and at most 1000."""
    level = crowd.topk(min(rank, crowd.shape[1])).values[:, -1:]
    return (values / torch.maximum(level, values.amax(1, keepdim=True) / 1000)).nan_to_num_(0, 0, 0)


def _graded(multiples: Tensor, scale: Scale) -> Tensor:
    alarm = scale.alarm * (multiples.amax(1).median() / scale.usual).clamp(min=1)
    return (multiples - 1).clamp_(min=0).div_(alarm - 1)


def _median(values: Tensor) -> Tensor:
    """The lower median over the clients."""
    return ops.median(ops.Matrix.from_stacked(values), lower=True, check=False)[0]
