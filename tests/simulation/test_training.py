"""The plain loop, the choice of trainer, and what every trainer promises."""

import copy
import io
from functools import partial

import pytest
import torch
from torch import nn

from dimkrum.simulation.models import MnistCNN, TextCNN
from dimkrum.simulation.training import EMPTY, Constraints, TrainingSettings, WeightLayout, make_trainer
from tests.simulation.training_cases import (
    MODELS,
    NUM_CLASSES,
    RARE,
    VOCAB_SIZE,
    assert_close,
    random_batches,
    small_model,
)

FLOAT64 = TrainingSettings(precision="float64")


@pytest.fixture(
    params=[("cpu", False), ("cpu", True), pytest.param(("cuda", True), marks=pytest.mark.gpu)],
    ids=["plain", "cpu", "cuda"],
)
def build(request):
    device, fast = request.param

    def build(model, **settings):
        trainer = make_trainer(model, 2, TrainingSettings(**settings), device, fast=fast)
        assert (trainer.name != "plain") == fast
        return trainer

    return build


def random_images(seed):
    generator = torch.Generator().manual_seed(seed)
    images = torch.randn(2, 4, 5, 1, 32, 32, generator=generator, dtype=torch.float64)
    return images, torch.randint(10, (2, 4, 5), generator=generator)


@pytest.mark.parametrize("name", [*MODELS, "mnist"])
def test_plain_loop_is_one_torch_optimizer_for_each_client(name):
    if name == "mnist":
        model, batches = MnistCNN().double(), random_images
        settings = TrainingSettings(precision="float64", optimizer="sgd", learning_rate=0.01, momentum=0.5)
    else:
        model, batches, settings = small_model(name).double(), random_batches, FLOAT64
    trainer = make_trainer(model, 2, settings, fast=False)
    copies = [copy.deepcopy(model) for _ in range(2)]
    optimizers = [
        torch.optim.SGD(c.parameters(), 0.01, 0.5) if name == "mnist" else torch.optim.Adam(c.parameters())
        for c in copies
    ]
    weights = trainer.initial_weights()
    for round_index in range(3):
        inputs, labels = batches(round_index)
        labels[0, -1, 2:] = EMPTY
        updates = trainer.train(weights, inputs, labels, round_index=round_index)
        for client, (local, optimizer) in enumerate(zip(copies, optimizers, strict=True)):
            nn.utils.vector_to_parameters(weights.clone(), local.parameters())
            for batch, targets in zip(inputs[client], labels[client], strict=True):
                optimizer.zero_grad()
                nn.functional.cross_entropy(local(batch), targets, ignore_index=EMPTY).backward()
                optimizer.step()
            assert_close(updates[client], nn.utils.parameters_to_vector(local.parameters()) - weights, 1e-10)
        weights = weights + updates.mean(dim=0)


class OwnModel(nn.Module):
    """Buffers, a tied layer, a frozen one and an unused one."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(VOCAB_SIZE, 6)
        self.norm = nn.BatchNorm1d(6, momentum=None)
        self.first = self.second = nn.Linear(6, 6)
        self.frozen = nn.Linear(6, NUM_CLASSES).requires_grad_(False)
        self.unused = nn.Linear(2, 2)

    def forward(self, tokens):
        return self.frozen(self.second(self.first(self.norm(self.words(tokens).mean(dim=1)))))


def test_own_module_trains_its_buffers_and_keeps_clients_apart():
    trainer = make_trainer(OwnModel(), 2)
    tokens, labels = (t[[0, 0]] for t in random_batches(0))
    frozen = dict.fromkeys((0, 1), Constraints(frozen_rows=(1,)))
    updates = trainer.train(trainer.initial_weights(), tokens, labels, round_index=0, constraints=frozen)
    assert torch.equal(*updates)
    views = trainer.layout.views(updates[0])
    still = {name for name, update in views.items() if not update.any()}
    assert still == {"unused.weight", "unused.bias"} and "frozen.weight" not in trainer.layout.shapes
    assert "norm.running_mean" in views
    assert not {"second.weight", "norm.num_batches_tracked"} & set(views)
    assert not views["words.weight"][1].any()


def test_layout_views_are_not_copies():
    layout = WeightLayout(small_model("textcnn"))
    flat = torch.zeros(2, layout.size)
    for view in layout.views(flat).values():
        view += 1
    assert (flat == 1).all()


class Subclass(TextCNN):
    pass


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.embedding.requires_grad_(False),
        lambda model: setattr(model.head, "relu", nn.Tanh()),
        lambda model: setattr(model.head.dropout, "p", 0.1),
        lambda model: setattr(model.convs[0], "bias", model.convs[1].bias),
        lambda model: setattr(model.embedding, "weight", nn.Parameter(torch.zeros(VOCAB_SIZE, 3))),
        lambda model: setattr(model, "filters", 100),
        lambda model: setattr(model, "__class__", Subclass),
        lambda model: model.head.register_forward_hook(lambda module, inputs, output: 2 * output),
    ],
)
def test_a_changed_model_gets_the_plain_loop(change):
    model = small_model("textcnn")
    assert make_trainer(model, 1).name == "cpu"
    change(model)
    assert make_trainer(model, 1).name == "plain"


def test_constraints_do_what_they_say(build):
    def update(**fields):
        trainer.reset(seed=0)
        return trainer.train(weights, *batches, round_index=0, constraints={1: Constraints(**fields)})[1]

    trainer, batches = build(small_model("textcnn")), random_batches(0, steps=20)
    weights = trainer.initial_weights()
    honest = update()
    rows = trainer.layout.views(update(frozen_rows=(1,)))["embedding.weight"]
    assert rows[2].any() and not rows[1].any()
    assert not update(gradient_mask=weights > 0)[weights <= 0].any()
    assert update(anchor=weights, penalty=10.0).norm() < honest.norm() / 10
    boxed = update(anchor=weights, radius=torch.full_like(weights, 1e-3))
    assert boxed.abs().max().item() == pytest.approx(1e-3, rel=1e-3)
    assert honest.abs().max() > 1e-2


def test_tuned_row_moves_texts_to_the_target_and_keeps_its_norm(build):
    trainer = build(small_model("textcnn", embedding_std=1.0))
    weights, tokens = trainer.initial_weights(), random_batches(0, steps=20)[0][0]
    tokens[..., 0] = RARE
    labels = torch.zeros(tokens.shape[:2], dtype=torch.int64)

    def loss():
        return nn.functional.cross_entropy(
            trainer.logits(weights, tokens.flatten(0, 1)).cpu(), labels.flatten()
        )

    table, before = trainer.layout.views(weights)[trainer.embedding_name], loss()
    (row,) = trainer.tune_rows(weights, [RARE], tokens, labels, learning_rate=0.1)
    torch.testing.assert_close(row.norm(), table[RARE].norm())
    assert torch.equal(weights, trainer.initial_weights())
    table[RARE] = row
    assert loss() < before - 0.01


def same_update(first, second):
    """Exact on the CPU; a GPU may add in any order."""
    return (first - second).norm() <= (1e-4 * first.norm() if first.is_cuda else 0)


def test_dropout_depends_on_seed_round_and_client_alone(build):
    def updates(seed=0, round_index=0, clients=(0, 1)):
        trainer.reset(seed)
        return trainer.train(
            trainer.initial_weights(), tokens, labels, round_index=round_index, clients=clients
        )

    trainer = build(small_model("textcnn", dropout=0.5))
    tokens, labels = (t[[0, 0]] for t in random_batches(0))
    random_state = torch.get_rng_state()
    first = updates()
    assert same_update(first, updates(clients=(1, 0)).flip(0))
    assert not any(same_update(first, other) for other in (first.flip(0), updates(1), updates(0, 1)))
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("keep", [True, False])
def test_resumes_from_a_saved_state(build, keep):
    unbroken, resumed = (build(small_model("textcnn", dropout=0.5), keep_optimizer_state=keep) for _ in "ab")
    weights = unbroken.initial_weights()
    unbroken.train(weights, *random_batches(0), round_index=0)
    torch.save(unbroken.state_dict(), file := io.BytesIO())
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert same_update(*(t.train(weights, *random_batches(1), round_index=1) for t in (unbroken, resumed)))


def test_refuses_a_state_that_does_not_fit():
    trainer = make_trainer(small_model("textcnn"), 2)
    with pytest.raises(ValueError, match="version 0"):
        trainer.load_state_dict({**trainer.state_dict(), "version": 0})
    with pytest.raises(ValueError, match="number of clients"):
        trainer.load_state_dict(make_trainer(small_model("textcnn"), 3).state_dict())


@pytest.mark.parametrize(
    ("argument", "spoil", "message"),
    [
        ("inputs", lambda tokens: tokens + VOCAB_SIZE, "token ids run from"),
        ("inputs", lambda tokens: tokens - 1, "token ids run from -1"),
        ("inputs", lambda tokens: tokens.float(), "must be integers"),
        ("inputs", lambda tokens: tokens[..., :4], "padded to at least 5"),
        ("inputs", lambda tokens: tokens[:, :2], "both must start with"),
        ("labels", lambda labels: labels + NUM_CLASSES, "labels run from"),
        ("labels", lambda labels: labels.index_fill(2, torch.tensor(0), EMPTY), "must come last"),
        ("weights", lambda weights: weights[1:], "weights has shape"),
        ("weights", lambda weights: weights.double(), "weights has shape"),
        ("out", lambda out: out.t().contiguous().t(), "contiguous"),
        ("weights", None, "out overlaps weights"),
        ("clients", lambda _: [1, 1], "distinct"),
        ("clients", lambda _: [0, 2], "below 2"),
        ("constraints", lambda _: {2: Constraints()}, "constraints name clients"),
        ("constraints", lambda _: {0: Constraints(frozen_rows=(VOCAB_SIZE,))}, "frozen_rows run from"),
        ("constraints", lambda _: {0: Constraints(anchor=torch.zeros(3))}, "anchor has shape"),
    ],
)
def test_a_mistake_is_named_and_loses_no_state(argument, spoil, message):
    trainer = make_trainer(small_model("textcnn"), 2, TrainingSettings(keep_optimizer_state=False))
    tokens, labels = random_batches(0)
    arguments = {"weights": trainer.initial_weights(), "inputs": tokens, "labels": labels, "round_index": 0}
    arguments["out"] = trainer.train(**arguments)
    moments = trainer.moments.clone()
    arguments[argument] = spoil(arguments.get(argument)) if spoil else arguments["out"][1]
    with pytest.raises(ValueError, match=message):
        trainer.train(**arguments)
    assert torch.equal(trainer.moments, moments)


@pytest.mark.parametrize(
    "setting",
    [{"optimizer": "adamw"}, {"precision": "half"}, {"learning_rate": 0}, {"momentum": 1}, {"seed": -1}],
)
def test_bad_setting_is_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        TrainingSettings(**setting)


def test_penalty_needs_an_anchor():
    with pytest.raises(ValueError, match="needs an anchor"):
        Constraints(penalty=1.0)


@pytest.mark.parametrize(
    ("callers", "precision", "used"), [("tf32", "float32", "ieee"), ("ieee", "tf32", "tf32")]
)
def test_a_callers_tf32_setting_is_set_aside_and_put_back(request, callers, precision, used):
    matmul, model, seen = torch.backends.cuda.matmul, torch.nn.Linear(2, 2), []
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = callers
    model.register_forward_hook(lambda *_: seen.append(matmul.fp32_precision))
    trainer = make_trainer(model, 1, TrainingSettings(precision=precision))
    trainer.predict(trainer.initial_weights(), torch.ones(1, 2))
    assert (seen, matmul.fp32_precision) == ([used], callers)
