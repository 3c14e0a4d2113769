"""Small models, generated batches, and the comparison with the plain loop that fast trainers must pass."""

import torch

from dimkrum.simulation.models import PAD, BiGRU, BiLSTM, TextCNN
from dimkrum.simulation.training import EMPTY, PlainTrainer

VOCAB_SIZE, NUM_CLASSES = 60, 3
RARE = VOCAB_SIZE - 1  # never drawn, so a test decides when this row is used
TOLERANCE = {"float64": 1e-8, "float32": 1e-3}

# No size is a multiple of a vector's width.
MODELS = {
    "textcnn": (TextCNN, {"embedding_dim": 21, "filters": 19, "hidden": 11}),
    "bigru": (BiGRU, {"embedding_dim": 21, "state_size": 19, "hidden": 11}),
    "bilstm": (BiLSTM, {"embedding_dim": 21, "state_size": 19, "hidden": 11}),
}


def small_model(name, **options):
    model_type, sizes = MODELS[name]
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return model_type(VOCAB_SIZE, NUM_CLASSES, **{**sizes, "dropout": 0.0, **options})


def random_batches(seed, clients=2, steps=4, batch=5, length=9):
    """Texts of every length from empty to full, with tokens from common to rare."""
    generator = torch.Generator().manual_seed(seed)
    shape = (clients, steps, batch)
    tokens = ((RARE - 1) * torch.rand(*shape, length, generator=generator) ** 3).long() + 1
    lengths = torch.randint(length + 1, (*shape, 1), generator=generator)
    tokens[torch.arange(length) >= lengths] = PAD
    return tokens, torch.randint(NUM_CLASSES, shape, generator=generator)


def rounds_with_idle_rows(steps=(110, 6, 6)):
    """Three rounds in which RARE idles for over 100 steps: within a round, and across two boundaries."""
    rounds = [random_batches(seed, steps=count) for seed, count in enumerate(steps)]
    for tokens, _ in rounds:
        assert not (tokens == RARE).any()
    rounds[0][0][0, [0, -2], 0, 0] = RARE
    rounds[0][0][1, 3, 0, 0] = rounds[-1][0][1, -2, 0, 0] = RARE
    rounds[1][1][:, -1, 2:] = EMPTY  # a short last batch
    return rounds


def assert_close(found, expected, tolerance, what="result"):
    error, size = (found.cpu() - expected.cpu()).norm().item(), expected.norm().item()
    assert error <= tolerance * size, f"{what} is off by {error:.2e} in a norm of {size:.2e}"


def plain_twin(trainer):
    """The plain loop for the same model and settings, on the CPU. Make it before `trainer` has run."""
    assert trainer.name != "plain", "no fast path was chosen"
    return PlainTrainer(trainer.model, trainer.num_clients, trainer.settings, "cpu")


def assert_trains_like_plain(trainer, rounds, clients=None, constraints=lambda weights: None):
    """Run both trainers through `rounds` of (inputs, labels), and compare updates and optimiser state."""
    plain, tolerance = plain_twin(trainer), TOLERANCE[trainer.settings.precision]
    weights = plain.initial_weights()
    for round_index, batches in enumerate(rounds):
        expected, found = (
            t.train(
                weights.to(t.device),
                *batches,
                round_index=round_index,
                clients=clients,
                constraints=constraints(weights.to(t.device)),
            )
            for t in (plain, trainer)
        )
        for row in range(len(expected)):
            assert_close(found[row], expected[row], tolerance, f"round {round_index}, row {row}")
        # Small tensors and single rows would hide in the norm of a whole update.
        views = plain.layout.views(found), plain.layout.views(expected)
        if trainer.settings.precision == "float64":
            for name in plain.layout.shapes:
                assert_close(*(v[name] for v in views), tolerance, f"round {round_index}, {name}")
        if "embedding.weight" in plain.layout.shapes:
            assert_close(*(v["embedding.weight"][:, RARE] for v in views), tolerance, "the rare row")
        weights = weights + expected.mean(dim=0)
    for found, expected in zip(trainer.moments, plain.moments, strict=True):
        assert_close(found, expected, tolerance, "a moment")
    assert torch.equal(trainer.step_counts, plain.step_counts)
