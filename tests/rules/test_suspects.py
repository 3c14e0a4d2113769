"""Who is distrusted, why and where."""

import pytest
import torch

import dimkrum
from dimkrum import Bucketing, Compose, NearestNeighborMixing, NormClipping, ops
from dimkrum.rules import suspects
from tests.rules.cases import DEVICES, assert_same_round, random_rows

N, WORDS, WIDTH = 10, 300, 20
IDS = [f"site{client}" for client in range(N)]
RULES = {"dim-krum": dimkrum.DimKrum, "quorum-krum": dimkrum.QuorumKrum}
STEPS = {
    "alone": [],
    "clipping": [NormClipping()],
    "mixing": [NearestNeighborMixing()],
    "bucketing": [Bucketing(3)],
    "clipping+bucketing": [NormClipping(), Bucketing(2)],
}
every_watchful_rule = pytest.mark.parametrize("name", RULES)
every_step = pytest.mark.parametrize("steps", STEPS)


def make(name, steps="alone"):
    rule = RULES[name](k=20, **{"memory": 0} if "bucketing" in steps else {})
    return Compose(*STEPS[steps], rule, seed=0) if STEPS[steps] else rule


def honest(seed=0, device="cpu"):
    shared, *own = random_rows(N + 1, (WORDS + 5) * WIDTH, seed, device=device).view(N + 1, -1, WIDTH)
    return [{"head": x[:5].double(), "table": x[5:]} for x in shared + torch.stack(own)]


def backdoored(size=12, device="cpu"):
    updates = honest(device=device)
    updates[3]["table"][217] += size
    updates[3]["table"][4] -= size * 0.8
    return updates


@every_watchful_rule
@every_step
@pytest.mark.parametrize("device", DEVICES)
def test_an_attacker_is_named_with_its_tensor_and_rows(name, steps, device):
    result = make(name, steps)(backdoored(20, device), IDS)
    assert list(result.suspects) == ["site3"]
    why = result.suspects["site3"]
    assert (why.tensors, why.rows) == (("table",), (217, 4)) and why.strength > 1
    assert str(why).endswith("the alarm level); in 'table'; rows 217, 4")


@every_watchful_rule
@every_step
def test_few_honest_updates_raise_an_alarm(name, steps):
    rule = make(name, steps)
    assert sum(len(rule(honest(seed)).suspects) for seed in range(30)) < 0.03 * 30 * N


@every_watchful_rule
def test_only_a_round_with_suspects_searches_for_places(name, monkeypatch):
    searches, search = [], ops.largest_gaps
    monkeypatch.setattr(ops, "largest_gaps", lambda *arguments: searches.append(1) or search(*arguments))
    assert not make(name)(honest()).suspects and not searches
    assert make(name)(backdoored()).suspects and searches == [1]


@every_watchful_rule
def test_strength_grows_with_the_attack_and_stays_finite(name):
    strengths = [make(name)(backdoored(size)).suspects[3].strength for size in (100, 1000, 1e37)]
    assert strengths[0] < strengths[1] < strengths[2] <= suspects.MAX_STRENGTH


def test_clipping_names_the_client_whose_size_it_hides():
    updates = honest()
    updates[3] = {key: 10 * tensor for key, tensor in updates[3].items()}
    for rule in (dimkrum.FedAvg(), dimkrum.DimKrum()):
        found = Compose(NormClipping(), rule)(updates).suspects
        assert list(found) == [3] and found[3].cause == suspects.LARGE_NORM


def test_a_remembered_suspect_is_named_without_places():
    rule = make("quorum-krum")
    rule(backdoored())
    why = rule(honest(1)).suspects[3]
    assert (why.cause, why.tensors, why.rows) == (suspects.BAD_RECORD, (), ())


@pytest.mark.parametrize(("pack", "tensors", "rows"), [
    (lambda own: [own["head"], own["table"]], (1,), (217, 4)),
    (lambda own: own["table"].flatten(), (), (217 * WIDTH + 7,)),
])  # fmt: skip
def test_layers_are_named_by_position_and_a_vector_by_its_columns(pack, tensors, rows):
    updates = backdoored()
    updates[3]["table"][217, 7] += 100 * (not tensors)
    why = make("dim-krum")(map(pack, updates)).suspects[3]
    assert (why.tensors, why.rows) == (tensors, rows)


def test_naming_suspects_changes_no_result(monkeypatch):
    watchful = dimkrum.DimKrum(k=20, seed=0)(backdoored())
    monkeypatch.setattr("dimkrum.rules.dim_krum.ALARM_DEVIATIONS", 1e9)
    blind = dimkrum.DimKrum(k=20, seed=0)(backdoored())
    assert watchful.suspects and not blind.suspects
    assert_same_round(watchful, blind)


def test_a_suspect_is_one_short_line():
    why = suspects.Suspect("odd", 2, ("a", "b\n", "c", "d", "e"), (7,), ("cf",))
    assert str(why) == "odd (2x the alarm level); in 'a', 'b\\n', 'c' and 2 more; words 'cf'"
