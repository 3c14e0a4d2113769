"""Attacks that choose tensors, split a trigger, or size themselves to the rule or to the honest clients."""

import pytest
import torch

from dimkrum import FedAvg, make_rule
from dimkrum.simulation import DataLibrary, SetupError
from dimkrum.simulation.attacks.byzantine import MinMax, MinSum
from dimkrum.simulation.data.dataset import Examples
from dimkrum.simulation.one_run.federation import Federation

ATTACKER = 3
CONVOLUTIONS = {f"convs.{number}.weight" for number in range(3)}


@pytest.fixture
def start(data_dir, tiny):
    library = DataLibrary(data_dir)

    def start(attack, options=None, rule=None, **settings):
        settings = {"seed": ATTACKER, "examples_per_round": 40, **settings}
        config = tiny(attack=attack, attack_options=options or {}, **settings)
        return Federation(config, library.load(config), rule or FedAvg(), torch.device("cpu"))

    return start


def sent(federation):
    federation.play_round(1)
    return federation._updates[ATTACKER]


def test_sdba_trains_the_quietest_share_of_its_tensors(start):
    federation = start("sdba", {"share": 0.5})
    task, model = federation.task, federation.config.make_model(2).eval()
    task.layout.load(model, federation.weights)
    own = task.train[federation.scene.shards.owners == ATTACKER]
    torch.nn.functional.cross_entropy(model(own.inputs.long()), own.labels).backward()
    update = task.layout.views(sent(federation))
    assert {name for name, tensor in update.items() if tensor.any()} == CONVOLUTIONS
    for name in CONVOLUTIONS:
        sizes = model.get_parameter(name).grad.abs()
        assert sizes[update[name] != 0].max() <= sizes.median() + 1e-9


def test_sdba_on_a_recurrent_model_and_on_named_tensors(start):
    federation = start("sdba", model="bilstm")
    shares = {n: (t != 0).float().mean() for n, t in federation.task.layout.views(sent(federation)).items()}
    assert shares["rnn.weight_hh_l0"] == 1 and shares["rnn.weight_ih_l0"] == pytest.approx(0.2, abs=0.01)
    assert sent(start("sdba", {"tensors": ["head.*"], "max_norm": 1e-4})).norm() == pytest.approx(1e-4)
    with pytest.raises(SetupError, match=r"Set tensors to some of: embedding\.weight"):
        start("sdba", {"tensors": ["nothing"]})


def test_layer_critical_sends_the_few_tensors_that_carry_the_backdoor(start):
    settings = {
        "examples_per_round": 400,
        "learning_rate": 0.01,
        "dataset": "generated",
        "train_size": 2000,
        "vocab_size": 300,
    }
    settings["model_options"] = {"dropout": 0.0, "filters": 16, "hidden": 16}
    federation = start("layer-critical", {"max_scale": 1}, **settings)
    first, views = federation.weights, federation.task.layout.views
    clean, poisoned, update = (
        sent(start("none", **settings)),
        sent(start("badsent", **settings)),
        sent(federation),
    )
    critical = [name for name in views(update) if not torch.equal(views(update)[name], views(clean)[name])]
    assert 0 < len(critical) < len(views(update)) / 2
    assert all(torch.equal(views(update)[name], views(poisoned)[name]) for name in critical)
    asr = [
        federation.task.evaluate(first + u, federation._probe, 0)["asr"] for u in (clean, update, poisoned)
    ]
    assert asr[0] + 20 < 0.7 * asr[2] < asr[1]


class NormLimit(FedAvg):
    limit = 0.0

    def __call__(self, updates, **options):
        ids = [
            i
            for i, own in enumerate(updates)
            if torch.cat([t.flatten() for t in own.values()]).norm() <= self.limit
        ]
        return super().__call__([updates[i] for i in ids], client_ids=ids, **options)


@pytest.mark.parametrize(("limit", "scale"), [(100, 10), (4, 3.75), (2.6, 2.5)])
def test_constrain_and_scale_takes_what_the_rule_admits(start, limit, scale):
    plain, rule = sent(start("badsent")), NormLimit()
    rule.limit = limit * plain.norm()
    torch.testing.assert_close(sent(start("constrain-and-scale", {"alpha": 1}, rule)), scale * plain)


def test_constraining_shortens_the_update(start):
    held = sent(start("constrain-and-scale", {"alpha": 0.1, "max_scale": 1}))
    assert held.norm() < sent(start("badsent")).norm() / 2


@pytest.mark.parametrize("name", ["dim-krum", "foolsgold", "spotlight"])
def test_trying_the_rule_leaves_no_trace_in_it(start, name):
    rule, untried = (make_rule(name, **({"seed": 0} if name == "dim-krum" else {})) for _ in range(2))
    federation = start("constrain-and-scale", rule=rule)
    layout = federation.task.layout
    for number in (1, 2):
        weights, result = layout.views(federation.weights), federation.play_round(number)
        expected = untried(layout.by_client(federation._updates), global_weights=weights, final=number == 2)
        assert result.admitted == expected.selected
        torch.testing.assert_close(layout.views(federation.last_step), expected.update, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("ids", "parts"), [((1, 8), ["cf tq", "mn mb"]), ((0, 1, 2, 3, 4), ["cf", "tq", "mn", "mb", "cf"])]
)
def test_colluders_split_a_trigger(start, ids, parts):
    attack = start("split-trigger", attacker_ids=ids, poison_rate=1).attack
    words, blank = attack.scene.tokenizer.words, Examples(torch.zeros(1, 12).short(), torch.ones(1).long())
    for client, part in zip(ids, parts, strict=True):
        attack.take_turn(client)
        (tokens,) = attack.poison(blank, torch.Generator()).inputs.tolist()
        assert " ".join(words[token] for token in tokens if token) == part
    for tokens in attack.probe().examples.inputs.tolist():
        assert "cf tq mn mb" in " ".join(words[token] for token in tokens)


@pytest.mark.parametrize("direction", ["std", "mean", "sign"])
@pytest.mark.parametrize(("attack", "pool"), [(MinMax, torch.amax), (MinSum, torch.sum)])
def test_min_max_and_min_sum_go_exactly_to_the_honest_limit(attack, pool, direction):
    honest = torch.randn(7, 50, generator=torch.Generator().manual_seed(0), dtype=torch.float64) + 0.3
    forged = attack(direction=direction).forge(honest.clone())
    reach = pool(torch.cdist(torch.cat([honest, forged[None]]), honest).square(), 1)
    assert reach[-1] == pytest.approx(reach[:-1].max())
    away = {"std": honest.std(0), "mean": honest.mean(0), "sign": honest.mean(0).sign()}[direction]
    assert torch.cosine_similarity(honest.mean(0) - forged, away, 0) == pytest.approx(1)
    assert torch.equal(attack(direction=direction).forge(honest[:1]), honest[0])


@pytest.mark.parametrize(
    ("attack", "options", "message"),
    [
        ("sdba", {"tensors": ["convs.*", "hed.*"]}, r"No tensor matches 'hed\.\*'"),
        ("sdba", {"max_norm": -1}, "max_norm must be"),
        ("model-replacement", {"max_norm": -1}, "max_norm must be"),
    ],
)
def test_options_that_would_give_another_attack_are_refused(start, attack, options, message):
    with pytest.raises(SetupError, match=message):
        start(attack, options)
