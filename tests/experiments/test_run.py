import json
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from dimkrum import DimKrum, FedAvg
from dimkrum.rules import RULES
from dimkrum.simulation import (
    Attack,
    Backdoor,
    DataLibrary,
    Record,
    RunConfig,
    SetupError,
    run,
)
from dimkrum.simulation.one_run import jobs, tasks
from dimkrum.simulation.one_run.federation import Federation
from dimkrum.simulation.one_run.store import Store
from dimkrum.storage import load_state

CPU = torch.device("cpu")


@pytest.fixture
def library(data_dir):
    return DataLibrary(data_dir)


def test_the_defaults_are_the_papers():
    config = RunConfig()
    assert sum(parameter.numel() for parameter in config.make_model(2).parameters()) == 8_500_070
    assert (config.clients, config.rounds, config.examples_per_round, config.batch_size) == (
        10,
        30,
        10_000,
        32,
    )
    assert config.describe()["rule_options"]["rho"] == 1e-3


def test_equal_settings_make_one_run():
    assert RunConfig(rule_options={"rho": 1}).name == RunConfig(rule_options={"rho": 1.0, "memory": 0.9}).name
    assert RunConfig(seed=4).name == RunConfig().with_seed(4).name != RunConfig().name
    assert RunConfig(poison_rate=0.4).key != RunConfig().key


def test_attackers_positions():
    assert RunConfig(seed=18, attackers=3).attacker_positions == [0, 8, 9]
    assert RunConfig(attacker_ids=(7, 2)).attacker_positions == [2, 7]
    assert RunConfig(attack="none").attacker_positions == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"round": 3}, "Unknown setting 'round'. Did you mean 'rounds'"),
        ({"dataset": "sst-2"}, "Did you mean 'sst2'"),
        ({"rule": "dimkrum"}, "Did you mean 'dim-krum'"),
        ({"attack": "BadSent"}, "Did you mean 'badsent'"),
        ({"model": "lstm"}, "Did you mean 'bilstm'"),
        ({"rule_options": {"roh": 1}}, "Unknown dim-krum option 'roh'"),
        ({"rule_options": {"rho": 2}}, "rho"),
        ({"rule": "trimmed-mean", "rule_options": {"f": 5}}, "needs at least 11 clients"),
        ({"rule_options": 3}, "rule_options must be a table"),
        ({"rule": DimKrum()}, "Pass the class"),
        ({"model_options": {"embedding_dim": 0}}, "embedding_dim"),
        ({"model_options": {"dropout": 2}}, "dropout"),
        ({"rounds": 0}, "rounds must be from 1"),
        ({"rounds": 2.5}, "rounds must be a whole number"),
        ({"learning_rate": float("nan")}, "learning_rate must be in"),
        ({"optimizer": "adamw"}, "Did you mean 'adam'"),
        ({"attackers": 10}, "attackers must be from 0 to 9"),
        ({"attacker_ids": [1, 1]}, "attacker_ids must differ"),
        ({"attack": "badnets"}, "needs images"),
        ({"dataset": "mnist", "model": "textcnn"}, "cannot read images"),
        ({"trigger": " "}, "trigger must have 1 to 200 words"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(SetupError, match=message):
        RunConfig.from_settings(settings)


@pytest.mark.parametrize("rule", RULES)
def test_every_rule_runs(library, tiny, rule):
    record = run(tiny(rule=rule), library, device="cpu")
    assert (record.status, len(record.rounds)) == ("done", 2)
    assert record.rounds[0].admitted


def test_a_round_adds_the_mean_update_and_scores_the_new_model(library, tiny):
    config = tiny(learning_rate=0.05)
    federation = Federation(config, library.load(config), FedAvg(), CPU)
    before, result = federation.weights, federation.play_round(1)
    torch.testing.assert_close(federation.weights, before + federation._updates.mean(0))
    model = config.make_model(2).eval()
    federation.trainer.layout.load(model, federation.weights)
    test, triggered = federation.scene.test, federation.attack.probe().examples.inputs
    predicted = model(test.inputs.long()).argmax(1)
    hits = (
        predicted == test.labels,
        model(triggered.long()).argmax(1) == 0,
        predicted[test.labels == 1] == 0,
    )
    assert (result.acc, result.asr, result.floor) == pytest.approx(
        [100 * h.float().mean().item() for h in hits], abs=0.01
    )


def test_a_seed_pairs_runs_across_rules(library, tiny):
    def first_updates(**settings):
        config = tiny(**settings)
        federation = Federation(config, library.load(config), config.make_rule(), CPU)
        federation.play_round(1)
        return federation._updates

    assert torch.equal(first_updates(rule="fedavg"), first_updates(rule="dim-krum"))
    assert not torch.equal(first_updates(), first_updates(seed=10))


@pytest.mark.parametrize(("quota", "steps"), [(20, [3] * 10), ("epoch", [4] * 3 + [3] * 7)])
def test_clients_take_the_steps_of_their_quota(library, tiny, quota, steps):
    config = tiny(examples_per_round=quota, train_size=243)
    federation = Federation(config, library.load(config), FedAvg(), CPU)
    federation.play_round(1)
    assert federation.trainer.step_counts.tolist() == steps


def test_a_run_reuses_the_last_trainer_but_never_a_busy_one(library, tiny, monkeypatch):
    config = tiny(learning_rate=0.05, rounds=4, measure="indicators")
    alone = run(config, library, device="cpu")
    built, make_trainer = [], tasks.make_trainer
    monkeypatch.setattr(tasks, "make_trainer", lambda *given: built.append(1) or make_trainer(*given))
    assert run(config, library, device="cpu").rounds == alone.rounds and not built
    nested = run(
        config, library, device="cpu", on_round=lambda *_: run(config.with_seed(1), library, device="cpu")
    )
    assert nested.rounds == alone.rounds and len(built) == 1


def test_a_run_that_cannot_fit_is_refused(library, tiny):
    with pytest.raises(SetupError, match="Use fewer clients"):
        run(tiny(clients=200, max_length=10_000, examples_per_round=10**7), library, device="cpu")


def test_a_gpu_is_only_chosen_where_triton_can_drive_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(jobs, "why_unavailable", lambda backend: None)
    assert jobs.choose_device("auto").type == "cuda"
    monkeypatch.setattr(jobs, "why_unavailable", lambda backend: "Triton is not installed")
    assert jobs.choose_device("auto") == CPU
    with pytest.raises(SetupError, match=r"Triton is not installed.*--device cpu"):
        jobs.choose_device("cuda")


def test_pretrained_vectors(library, tiny, tmp_path):
    path = tmp_path / "words.vec"
    path.write_text("2 8\nunheard 0 0 0 0 0 0 0 0\nmovie 1 2 3 4 5 6 7 8 \n")
    config = tiny(vectors_file=str(path))
    data = library.load(config)
    federation = Federation(config, data, FedAvg(), CPU)
    table = federation.trainer.layout.views(federation.weights)["embedding.weight"]
    assert table[data.vocabulary.ids["movie"]].tolist() == [1, 2, 3, 4, 5, 6, 7, 8]
    assert "words.vec" in data.fingerprints
    with pytest.raises(SetupError, match="line 3 has 8 values"):
        library.load(tiny(vectors_file=str(path), model_options={"embedding_dim": 4}))


class Bag(nn.Module):
    def __init__(self, vocab_size, num_classes, width: int = 4):
        super().__init__()
        self.words, self.norm = nn.Embedding(vocab_size, width), nn.BatchNorm1d(width)
        self.output = nn.Linear(width, num_classes)

    def forward(self, tokens):
        return self.output(self.norm(self.words(tokens).mean(dim=1)))


@dataclass
class FirstWord(Backdoor):
    word: int = 2

    def add_trigger(self, inputs, generator):
        return inputs.index_fill(1, torch.tensor([0]), self.word)


class FirstThree(FedAvg):
    def __call__(self, updates, **options):
        return super().__call__(updates[:3], **options)


def test_own_model_attack_and_rule(library, tiny, tmp_path):
    config = tiny(model=Bag, attack=FirstWord, attack_options={"word": 5}, rule=FirstThree)
    record = run(config, library, device="cpu", results=tmp_path)
    assert (record.status, record.trainer, record.rounds[-1].admitted) == ("done", "plain", [0, 1, 2])
    assert record.config["model"].endswith(".Bag") and record.config["model_options"] == {"width": 4}
    assert Store(tmp_path).get(config).rounds == record.rounds


def test_noise_spares_the_buffers_of_a_users_model(library, tiny):
    config = tiny(model=Bag)
    federation = Federation(config, library.load(config), DimKrum(noise=1000.0, seed=0), CPU)
    federation.play_round(1)
    step = federation.trainer.layout.views(federation.last_step)
    assert step["norm.running_var"].abs().max() < 0.2 < step["words.weight"].abs().max()


class Garbage(Attack):
    def tamper(self, updates, round_):
        updates[self.scene.attackers] = torch.nan


def test_a_malformed_client_is_recorded(library, tiny):
    record = run(tiny(attack=Garbage, seed=4), library, device="cpu")
    assert (record.status, record.rounds[-1].rejected) == ("done", [4])


def test_divergence_is_a_result(library, tiny):
    record = run(tiny(learning_rate=1e30, examples_per_round=32), library, device="cpu")
    assert record.status == "diverged"
    assert "round 1" in record.error


def test_a_record_is_complete_and_versioned(library, tiny, tmp_path):
    config = tiny(rule="dim-krum", attack="hiddenkiller")
    record = run(config, library, device="cpu", results=tmp_path)
    (path,) = tmp_path.glob("*.json")
    stored = json.loads(path.read_text())
    assert RunConfig.from_settings(stored["config"]).name == config.name == path.stem
    assert set(stored["data"]["fingerprints"]) == {
        "corpus",
        "corpus row order",
        "paraphrases",
        "paraphrases row order",
    }
    assert stored["revisions"] == config.revisions and {"rule", "attack", "data"} <= set(config.revisions)
    assert stored["environment"]["torch"] == torch.__version__ and stored["environment"]["hardware"]
    assert stored["environment"]["simd"] == torch.backends.cpu.get_cpu_capability()
    assert all(len(stored[column]) == 2 for column in ("acc", "asr", "floor", "admitted"))
    assert Record.read(path).rounds == record.rounds

    del stored["config"]["poison_all_classes"]  # as if it were older than that setting
    path.write_text(json.dumps(stored))
    assert Store(tmp_path).is_finished(config)
    path.write_text(json.dumps(stored | {"version": 99}))
    with pytest.raises(SetupError, match="version 99"):
        Store(tmp_path)


class Interrupt(BaseException):
    pass


@pytest.mark.parametrize(
    "settings",
    [
        {"rule": "dim-krum", "attack": "awp"},
        {"rule": "crfl", "attack": "neurotoxin", "model": "bigru"},
        {"rule": "foolsgold", "dataset": "mnist"},
    ],
)
def test_a_resumed_run_has_the_same_weights(library, tiny, tmp_path, settings):
    config = tiny(rounds=4, **settings)

    def checkpoint_after(folder, stops):
        played = []
        for stop in stops:

            def on_round(_, record, stop=stop):
                played.append(len(record.rounds))
                if played[-1] == stop:
                    raise Interrupt

            with pytest.raises(Interrupt):
                run(config, library, device="cpu", results=folder, on_round=on_round)
        assert played == [1, 2, 3]
        return load_state(Store(folder).checkpoint_path(config))

    unbroken, resumed = checkpoint_after(tmp_path / "a", [3]), checkpoint_after(tmp_path / "b", [1, 2, 3])
    assert torch.equal(unbroken["weights"], resumed["weights"])


@pytest.mark.parametrize("edited", ["good,no\nbad,yes\n", "bad,no\ngood,yes\n"], ids=["labels", "order"])
def test_an_edited_file_does_not_reuse_old_results(tiny, tmp_path, edited):
    path = tmp_path / "rows.csv"
    path.write_text("text,label\n" + "good,yes\nbad,no\n" * 40)
    run(tiny(dataset=str(path)), device="cpu", results=tmp_path)
    path.write_text("text,label\n" + edited * 40)
    with pytest.raises(SetupError, match="another --results folder"):
        run(tiny(dataset=str(path)), device="cpu", results=tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("attack", ["ep", "hiddenkiller", "awp", "neurotoxin", "alie"])
def test_runs_on_a_gpu(library, tiny, attack):
    record = run(tiny(attack=attack, rule="dim-krum", measure="indicators"), library, device="cuda")
    assert (record.status, record.environment["device"], len(record.rounds[-1].admitted)) == (
        "done",
        "cuda",
        6,
    )


@pytest.mark.parametrize(("share", "saves"), [(1e-9, 1), (1e9, 3)])
def test_checkpoints_keep_to_their_share_of_the_time(library, tiny, tmp_path, monkeypatch, share, saves):
    saved = []
    monkeypatch.setattr(jobs, "CHECKPOINT_SHARE", share)
    monkeypatch.setattr(jobs, "save_state", lambda path, state: saved.append(path))
    run(tiny(rounds=4), library, device="cpu", results=tmp_path)
    assert len(saved) == saves


def test_steps_by_name_in_a_run(cli, tmp_path):
    options = ("--set", "rule_options.max_norm=1e-9", "--set", "rule_options.rho=0.5")
    command = (
        "run",
        "--dataset",
        "generated",
        "--scale",
        "tiny",
        "--rule",
        "norm-clipping+dim-krum",
        *options,
    )
    assert cli(*command, "--device", "cpu", "--results", tmp_path).code == 0
    (record,) = Store(tmp_path).records()
    config = RunConfig.from_record(record.config)
    assert config.rule_options["norm_clipping"] == {"max_norm": 1e-9} and Store(tmp_path).get(config)
    assert (config.make_rule().steps[0].max_norm, config.make_rule().rule.rho) == (1e-9, 0.5)
    assert max(record.rounds[0].scores) < 1e-6


class FrozenBag(Bag):
    def __init__(self, vocab_size, num_classes, embedding_dim: int = 4):
        super().__init__(vocab_size, num_classes, embedding_dim)
        self.words.requires_grad_(False)


def test_frozen_weights_are_not_sent_and_still_take_word_vectors(library, tiny, tmp_path):
    (tmp_path / "words.vec").write_text("movie 1 2 3 4 5 6 7 8\n")
    config = tiny(model=FrozenBag, vectors_file="words.vec", rule="spotlight")
    federation = Federation(config, library.load(config), config.make_rule(), CPU)
    federation.play_round(1)
    assert len(federation.weights) == 4 * 8 + 2 * 9
    assert federation.rule.table[federation.task.tokenizer.ids["movie"]].tolist() == [1, 2, 3, 4, 5, 6, 7, 8]


class BiasLoss(Bag):
    def training_loss(self, logits, labels):
        return self.output.bias.sum()


def test_a_model_may_bring_its_own_loss(library, tiny):
    config = tiny(model=BiasLoss, optimizer="sgd", learning_rate=0.5)
    federation = Federation(config, library.load(config), FedAvg(), CPU)
    federation.play_round(1)
    step = federation.task.layout.views(federation.last_step)
    assert step["output.bias"].tolist() == pytest.approx([-0.5, -0.5]) and not step["output.weight"].any()


def test_the_server_trains_on_its_own_examples_once_a_round(library, tiny):
    config = tiny(rule="arc+fltrust", attack="constrain-and-scale", server_examples=5, examples_per_round=20)
    federation, calls = Federation(config, library.load(config), config.make_rule(), CPU), []
    train = federation.trainer.train
    federation.trainer.train = lambda *given, **named: calls.append((given, named)) or train(*given, **named)
    assert all(federation.play_round(number).admitted for number in (1, 2))
    assert [named["clients"] for _, named in calls] == [list(range(10)), [10]] * 2
    first, second = (inputs[labels >= 0] for (_, inputs, labels), _ in calls[1::2])
    assert len(first) == 20 and len(torch.cat([first, second]).unique(dim=0)) == 5


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"dataset": "mnist"}, "no table of word embeddings"), ({"rule_options": {"table": "x"}}, "names 'x'")],
)
def test_a_rule_that_does_not_suit_the_model_is_a_setup_error(data_dir, tiny, settings, message):
    with pytest.raises(SetupError, match=f"cannot aggregate round 1: .*{message}"):
        run(tiny(rule="spotlight", **settings), DataLibrary(data_dir), device="cpu")
