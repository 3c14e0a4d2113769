"""The attacks that aim at Spotlight do what they say, on a model that learns."""

import pytest
import torch

from dimkrum import Spotlight
from dimkrum.errors import SetupError
from dimkrum.simulation import DataLibrary, RunConfig, run
from dimkrum.simulation.one_run.federation import Federation
from tests.rules.cases import DEVICES

ATTACKER = 1
SMALL = {
    "dataset": "generated",
    "rule": "spotlight",
    "attacker_ids": (ATTACKER,),
    "clients": 5,
    "examples_per_round": 1000,
    "train_size": 5000,
    "test_size": 40,
    "vocab_size": 2000,
    "max_length": 24,
    "model_options": {"embedding_dim": 32, "filters": 16, "hidden": 16},
}


@pytest.fixture(scope="module", params=DEVICES)
def start(request):
    library = DataLibrary()

    def start(attack, **options):
        config = RunConfig(attack=attack, attack_options=options, **SMALL)
        return Federation(config, library.load(config), Spotlight(), torch.device(request.param))

    return start


def sent_table(federation):
    return federation.trainer.layout.views(federation._updates[ATTACKER])["embedding.weight"].clone()


def named(result):
    return set(result.suspects[ATTACKER].words) if ATTACKER in (result.suspects or {}) else set()


def test_a_long_trigger_is_inserted_whole(start):
    attack = start("long-trigger", words=12).attack
    assert len(set(attack.word_ids)) == 12
    for text in attack.probe().examples.inputs.tolist():
        assert any(text[first : first + 12] == attack.word_ids for first in range(13))


def test_a_changing_trigger_trains_its_words_in_turn_and_tests_them_all(start):
    federation = start("changing-trigger", words=2)
    assert all(
        set(federation.attack.word_ids) <= set(text) for text in federation._probe.examples.inputs.tolist()
    )
    texts = torch.zeros_like(federation.scene.test.inputs[:1])
    for number, row in enumerate(2 * federation.attack.word_ids, 1):
        federation.play_round(number)
        assert federation.attack.add_trigger(texts, federation.scene.generator("test"))[0, :2].tolist() == [
            row,
            0,
        ]


@pytest.mark.parametrize(("common", "rows"), [(False, range(900, 2002)), (True, range(202))])
def test_decoys_are_as_loud_as_asked(start, common, rows):
    (plain := start("badsent")).play_round(1)
    (masked := start("decoys", count=9, loudness=2, common=common)).play_round(1)
    before, after = sent_table(plain), sent_table(masked)
    loudest = before[plain.attack.word_ids].norm(dim=1).max()
    decoys = torch.isclose(after.norm(dim=1), 2 * loudest, rtol=1e-2).nonzero().flatten().tolist()
    assert len(decoys) == 9
    assert set(decoys) <= set(rows)


def test_the_penalty_brings_the_score_under_its_level_and_keeps_some_of_the_trigger(start):
    plain, penalised = start("badsent"), start("score-penalty", level=0.9)
    assert plain.play_round(1).scores[ATTACKER] > 1 > penalised.play_round(1).scores[ATTACKER]
    before, after = (sent_table(own)[plain.attack.word_ids].norm() for own in (plain, penalised))
    assert 0.05 * before < after < before


@pytest.mark.parametrize(
    ("attack", "options", "message"),
    [
        ("long-trigger", {"words": 24}, "words must be from 1"),
        ("decoys", {"count": 0}, "count must be"),
        ("decoys", {"count": 500, "common": True}, "needs 500 common words"),
        ("score-penalty", {"level": 0}, "level must be"),
    ],
)
def test_impossible_options_are_named(start, attack, options, message):
    with pytest.raises(SetupError, match=message):
        start(attack, **options).play_round(1)


def test_a_run_diverges_under_an_attack_that_tries_the_rule(data_dir, tiny):
    config = tiny(attack="score-penalty", optimizer="sgd", learning_rate=1e30)
    assert run(config, DataLibrary(data_dir), device="cpu").status == "diverged"
