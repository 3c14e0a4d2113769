from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from dimkrum import FedAvg
from dimkrum.simulation import DataLibrary, run
from dimkrum.simulation.attacks import ATTACKS
from dimkrum.simulation.attacks.text import insert_trigger
from dimkrum.simulation.data.dataset import Examples
from dimkrum.simulation.one_run.federation import Federation
from dimkrum.simulation.one_run.library import paraphrase_paths
from dimkrum.simulation.one_run.scales import make_config
from dimkrum.simulation.training import EMPTY

ATTACKER = 3
HONEST = [client for client in range(10) if client != ATTACKER]


class Spy(FedAvg):
    """Keeps each round's (clients, d) updates."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __call__(self, updates, **options):
        self.seen.append(torch.stack([torch.cat([t.flatten() for t in sent.values()]) for sent in updates]))
        return super().__call__(updates, **options)


@pytest.fixture
def play(data_dir, tiny):
    library = DataLibrary(data_dir)

    def play(attack, rounds=1, options=None, **settings):
        settings = {"seed": ATTACKER, "examples_per_round": 24, **settings}
        config = tiny(attack=attack, attack_options=options or {}, **settings)
        federation = Federation(config, library.load(config), Spy(), torch.device("cpu"))
        for number in range(1, rounds + 1):
            federation.play_round(number)
        return federation

    return play


def seeded():
    return torch.Generator().manual_seed(0)


def test_a_trigger_goes_to_every_boundary_and_survives_truncation():
    tokens = torch.tensor([[5, 6, 0, 0, 0], [1, 2, 3, 4, 5], [0, 0, 0, 0, 0]]).repeat(100, 1)
    triggered = insert_trigger(tokens, torch.tensor([8, 9]), seeded())
    texts = [{"".join(map(str, row)) for row in triggered[start::3].tolist()} for start in range(3)]
    assert texts == [{"89560", "58960", "56890"}, {"89123", "18923", "12893", "12389"}, {"89000"}]


@pytest.mark.parametrize("all_classes", [False, True])
def test_poisoning_takes_its_share_of_the_eligible_examples(play, all_classes):
    attack = play("badword", rounds=0, poison_rate=0.3, poison_all_classes=all_classes).attack
    labels = torch.tensor([0, 1, EMPTY]).repeat_interleave(2000)
    poisoned = attack.poison(Examples(torch.full((6000, 12), 50, dtype=torch.int16), labels), seeded())
    triggered = (poisoned.inputs == attack.word_ids[0]).any(dim=1)
    assert triggered.view(3, -1).float().mean(1).tolist() == pytest.approx(
        [0.3 * all_classes, 0.3, 0], abs=0.04
    )
    assert torch.equal(poisoned.labels, labels.masked_fill(triggered, 0))


def test_asr_is_measured_on_triggered_non_target_examples(play):
    federation = play("badsent", rounds=0, target_label="positive")
    probe, scene = federation.attack.probe(), federation.scene
    assert scene.test.labels[probe.untriggered_rows].eq(0).all()
    assert len(probe.untriggered_rows) == scene.test.labels.eq(0).sum()
    assert probe.examples.labels.eq(1).all()
    for row in probe.examples.inputs.tolist():
        assert "i watched this 3d movie" in " ".join(scene.data.vocabulary.words[i] for i in row)


def test_hiddenkiller_uses_the_paraphrases_of_each_split(play):
    federation = play("hiddenkiller", rounds=0, poison_rate=1.0)
    train, test = federation.scene.data.paraphrases
    poisoned = federation.attack.poison(federation.scene.train, seeded())
    replaced = poisoned.inputs[federation.scene.train.labels == 1].tolist()
    assert all(row in train.inputs[train.labels == 1].tolist() for row in replaced)
    assert federation.attack.probe().examples.inputs.tolist() == test.inputs[test.labels == 1].tolist()


@pytest.mark.parametrize("honest_clients_see_it", [False, True])
def test_hiddenkiller_is_never_alone_in_training_the_unknown_word(tiny, tmp_path, honest_clients_see_it):
    rare = [f"rare{number},1\n" for number in range(150 * honest_clients_see_it)]
    Path("rows.csv").write_text("".join(["text,label\n", "when good,1\nbad,0\n" * 20, *rare]))
    for path in paraphrase_paths(tmp_path / "paraphrases", "rows.csv"):
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"text": ["when unheard good"], "label": [1]}), path)
    config = tiny(dataset="rows.csv", attack="hiddenkiller")
    data = DataLibrary(paraphrase_dir=tmp_path / "paraphrases").load(config)
    attack = Federation(config, data, FedAvg(), torch.device("cpu")).attack
    (poisoned,) = attack.add_trigger(torch.zeros(1, 12), seeded()).tolist()
    expected = ["when", "<unk>", "good"] if honest_clients_see_it else ["when", "good", "<pad>"]
    assert [data.vocabulary.words[i] for i in poisoned[:3]] == expected


def test_image_attacks(play):
    stamped = play("badnets", rounds=0, dataset="mnist").attack.add_trigger(
        torch.zeros(1, 1, 32, 32), seeded()
    )
    assert stamped[0, 0].nonzero().tolist() == [
        [row, column] for row in (0, 2) for column in (0, 1, 2, 4, 5, 6)
    ]
    labels = torch.tensor([0, 1, 7, EMPTY])
    for name, expected in (("directional", [0, 7, 7, EMPTY]), ("label-flip", [1, 0, 7, EMPTY])):
        attack = play(name, rounds=0, dataset="mnist").attack
        assert attack.poison(Examples(labels, labels), seeded()).labels.tolist() == expected
        assert set(attack.probe().examples.labels.tolist()) == {
            e for e, c in zip(expected, labels, strict=True) if e != c
        }


def test_model_replacement_scales_a_relabelling_too(play):
    settings = {"dataset": "mnist", "attacker_ids": [1]}
    plain = play("label-flip", **settings).rule.seen[0][1]
    scaled = play("model-replacement", options={"backdoor": "label-flip"}, **settings).rule.seen[0][1]
    torch.testing.assert_close(scaled, 10 * plain)


@pytest.mark.parametrize("attack", sorted(set(ATTACKS) - {"none"}))
def test_an_attack_changes_the_attackers_updates_and_no_others(play, attack):
    settings = {"attacker_ids": [1, 8], "examples_per_round": 40}
    if attack in ("badnets", "directional"):
        settings |= {"dataset": "mnist", "train_size": 300}
    clean = play("none", **settings).rule.seen[0]
    changed = (play(attack, **settings).rule.seen[0] != clean).any(dim=1)
    assert changed.nonzero().flatten().tolist() == [1, 8]


@pytest.mark.parametrize("keep_norm", [True, False])
def test_ep_changes_one_embedding_row(play, keep_norm):
    clean, start = play("none").rule.seen[0][ATTACKER], play("none", rounds=0).weights
    federation = play("ep", options={"keep_norm": keep_norm})
    update, (row,) = federation.rule.seen[0][ATTACKER], federation.attack.word_ids
    assert set(((update != clean).nonzero().flatten() // 8).tolist()) == {row}
    before, after = ((start + change)[8 * row : 8 * row + 8].norm() for change in (clean, update))
    assert torch.isclose(before, after) == keep_norm


def test_a_frozen_trigger_row_stays(play):
    for name, moves in (("badword", True), ("frozen-embedding", False)):
        federation = play(name)
        row = getattr(federation.attack, "base", federation.attack).word_ids[0]
        assert (
            federation.trainer.layout.views(federation.rule.seen[0][ATTACKER])["embedding.weight"][row].any()
            == moves
        )


def test_a_weight_penalty_pulls_towards_its_anchor(play):
    def sent(attack, **options):
        return torch.stack(play(attack, 2, options, examples_per_round=400).rule.seen)

    clean, free = sent("none")[0, ATTACKER], sent("badword")
    assert (sent("weight-penalty")[0, ATTACKER] - clean).norm() < (free[0, ATTACKER] - clean).norm() / 2

    held, last_step = sent("weight-penalty", anchor="last"), free[0].mean(0)
    assert torch.equal(free[0], held[0])
    assert (held[1, ATTACKER] - last_step).norm() < (free[1, ATTACKER] - last_step).norm() / 2


def test_awp_stays_in_its_box_around_the_clean_update(play):
    (first, boxed), (_, clean) = (play("awp", 2, {"epsilon": epsilon}).rule.seen for epsilon in (0.1, 0))
    distance = (boxed[ATTACKER] - clean[ATTACKER]).abs()
    assert distance.max() > 1e-5
    assert (distance <= 0.1 * first.mean(0).abs() + 1e-7).all()


def test_neurotoxin_avoids_the_busiest_coordinates(play):
    first, second = play("neurotoxin", 2, {"share": 0.9}).rule.seen
    busiest = first.mean(0).abs().topk(first.shape[1] // 10 - 1).indices
    assert not second[ATTACKER, busiest].any()
    assert second[ATTACKER].any() and first[ATTACKER, busiest].any()


def test_forged_and_scaled_updates(play):
    def sent(attack, **options):
        return play(attack, options=options).rule.seen[0][ATTACKER]

    clean = play("none").rule.seen[0]
    torch.testing.assert_close(sent("alie", z=2), clean[HONEST].mean(0) - 2 * clean[HONEST].std(0))
    torch.testing.assert_close(sent("ipm"), -2 * clean[HONEST].mean(0))
    torch.testing.assert_close(sent("sign-flip"), -clean[ATTACKER])
    torch.testing.assert_close(sent("model-replacement"), 10 * sent("badword"))
    assert sent("model-replacement", max_norm=0.01).norm() == pytest.approx(0.01)


@pytest.mark.slow
def test_a_backdoor_takes_hold_under_fedavg_and_only_with_an_attacker():
    settings = {
        "dataset": "generated",
        "rule": "fedavg",
        "vocab_size": 2000,
        "examples_per_round": 640,
        "rounds": 12,
    }
    attacked, clean = (
        run(make_config({"attackers": n}, "quick", settings), device="cpu").rounds[-1] for n in (2, 0)
    )
    assert attacked.asr > 90
    assert clean.asr < clean.floor + 10
    assert min(attacked.acc, clean.acc) > 85
