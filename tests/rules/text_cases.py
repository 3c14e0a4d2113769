"""Updates to a small text model, in which a client can plant a trigger as training would."""

import math
from dataclasses import replace

import torch

from dimkrum import Spotlight
from dimkrum.rules.spotlight.anatomy import Anatomy, Reader

N, WORDS, COMMON, WIDTH = 9, 500, 300, 48
ATTACKER, TRIGGER, NOISE = 2, 377, 0.01
FAINT = 0.7  # a loudness that raises no alarm in any one round
TABLE, READER = "embedding.weight", "conv.weight"
SHAPES = {TABLE: (WORDS, WIDTH), READER: (64, WIDTH, 3), "conv.bias": (64,), "head.weight": (2, 64)}
VOCABULARY = [f"word{row}" for row in range(WORDS)]


class SpotlightOnAnything(Spotlight):
    """For the tests of every rule, whose updates have no words: their first tensor is table and reader."""

    def aggregate(self, cohort, round_):
        shapes, place = list(cohort.structure.shapes), cohort.roles.floats[0]
        shapes[place] = math.prod(shapes[place]) // 2, 2
        return super().aggregate(replace(cohort, structure=cohort.structure._replace(shapes=shapes)), round_)

    def _locate(self, cohort):
        place, generator = cohort.roles.floats[0], torch.Generator().manual_seed(0)
        table = torch.randn(
            cohort.structure.shapes[place], generator=generator, dtype=torch.float32, device="cpu"
        )
        return Anatomy(place, (Reader(place, 1),)), table


def text_round(seed=0, n=N, dtype=torch.float32, device="cpu"):
    """Honest updates, and the global weights, which are the same for every seed.

    The first rows are common words, and move ten times as far as the others.
    """

    def draw(seed, scale):
        generator = torch.Generator().manual_seed(seed)
        values = {key: torch.randn(shape, generator=generator) for key, shape in SHAPES.items()}
        return {key: (scale * value).to(device, dtype) for key, value in values.items()}

    updates = [draw(1 + 100 * seed + client, NOISE) for client in range(n)]
    for update in updates:
        update[TABLE][COMMON:] /= 10
    return updates, draw(0, 1)


def attacked(seed=0, loudness=4.0, **options):
    updates, w = text_round(seed, **options)
    plant(updates[ATTACKER], w, TRIGGER, loudness)
    return updates, w


def play(rule, updates_and_weights, ids=None):
    updates, w = updates_and_weights
    return rule(updates, ids, w)


def tune(reader, embedding, loudness, axis=1):
    """Add to a reader, in place, a response to one embedding of `loudness` times its usual size."""
    taps = reader.movedim(axis, -1)
    generator = torch.Generator().manual_seed(int(1e6 * embedding[0].abs()))  # other signs for each word
    signs = torch.randn(taps.shape[:-1], generator=generator).sign().to(reader)
    taps += loudness * NOISE * signs[..., None] * embedding / embedding.norm()


def plant(update, weights, row, loudness=4.0, movement=10.0):
    tune(update[READER], weights[TABLE][row], loudness)
    update[TABLE][row] *= movement
