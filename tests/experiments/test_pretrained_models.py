"""Pretrained transformers in the runner: tiny random ones of each kind, and real ones from the Hub."""

import re
import shutil

import pytest
import torch

from dimkrum.simulation import DataLibrary, RunConfig, SetupError, run
from dimkrum.simulation.attacks import ATTACKS
from dimkrum.simulation.attacks.text import insert_trigger
from dimkrum.simulation.data.subwords import SubwordTokenizer
from dimkrum.simulation.one_run.federation import Federation
from dimkrum.simulation.pretrained import PACKED_DECODERS, PACKED_ENCODERS, PretrainedClassifier
from dimkrum.simulation.training import make_trainer

transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
pytest.importorskip("peft")

MINILM, GPT2 = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
OWN_SIZES = {
    "distilbert": {"hidden_dim": 24},
    "electra": {"embedding_size": 16},
    "qwen2": {"num_key_value_heads": 1},
    "t5": {"d_kv": 8, "d_ff": 24},
}
TEXTS = ["", "word1", "good3 word7 unheard", *(" ".join(["bad1 word2"] * count) for count in range(1, 18))]


def save_model(folder, kind):
    """With a byte-level tokenizer that frames texts as RoBERTa's does or, for a decoder, not at all."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    words = [f" {first}{second}" for first in "abcdefghij" for second in "abcdefghij"] * 2
    tokenizer.train_from_iterator(TEXTS + words, special_tokens=["<s>", "<pad>", "</s>"], show_progress=False)
    if kind not in PACKED_DECODERS:
        tokenizer.post_processor = tokenizers.processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    wrapper = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer._tokenizer, pad_token="<pad>", eos_token="</s>"
    )
    wrapper.save_pretrained(folder)
    ids = {"vocab_size": len(wrapper), "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(kind, **SIZES, **ids, **OWN_SIZES.get(kind, {}))
    config.initializer_range = 0.5  # so that attention and positions matter
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("bert"), "bert")


@pytest.fixture(scope="module")
def library(data_dir):
    return DataLibrary(data_dir)


def from_the_hub(name):
    try:
        return SubwordTokenizer(name)
    except SetupError as error:
        pytest.skip(f"the Hugging Face Hub cannot be reached: {error}")


@pytest.mark.parametrize("kind", [*PACKED_ENCODERS, *PACKED_DECODERS, "mpnet", "t5"])
def test_a_batch_gives_what_the_library_gives_for_each_text_alone(tmp_path, kind):
    tokenizer = SubwordTokenizer(save_model(tmp_path, kind))
    model, shapes = PretrainedClassifier(tokenizer, 3).double(), []
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.1)
    model.backbone.register_forward_hook(lambda _, __, output: shapes.append(output[0].shape))
    found = model(torch.from_numpy(tokenizer.encode_texts(TEXTS, 200)).long())
    assert (shapes[0][0] < len(TEXTS)) == (kind not in ("mpnet", "t5")), "texts share rows"

    own = transformers.AutoTokenizer.from_pretrained(tmp_path, add_prefix_space=True)
    means = torch.cat([model.backbone(torch.tensor([own(t).input_ids or [1]]))[0].mean(1) for t in TEXTS])
    expected = model.head(torch.nn.functional.layer_norm(means, (16,)))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = [torch.autograd.grad(logits.square().sum(), trained) for logits in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-2)


def test_only_adapters_and_the_head_are_sent_and_the_backbone_is_shared(bert):
    model = PretrainedClassifier(SubwordTokenizer(bert), 2, lora_rank=4)
    trainer = make_trainer(model, 3)
    assert trainer.layout.size == 2 * 2 * (2 * 4 * 16) + 2 * 17
    tables = [each.get_input_embeddings().weight for each in (model, trainer.model)]
    assert tables[0].data_ptr() == tables[1].data_ptr()
    assert model.head.weight.data_ptr() != trainer.model.head.weight.data_ptr()


def test_defaults_follow_the_model(bert):
    lora, full = (RunConfig(model=bert, model_options={"lora_rank": rank}) for rank in (8, 0))
    assert lora.model == f"hf:{bert}" and lora.examples_per_round < 1000 and not lora.keep_optimizer_state
    assert full.learning_rate < RunConfig().learning_rate < lora.learning_rate
    assert RunConfig(model=bert, learning_rate=1e-3).learning_rate == 1e-3


@pytest.mark.parametrize("rank", [4, 0])
@pytest.mark.parametrize("attack", sorted(set(ATTACKS) - {"none", "badnets", "directional"}))
def test_attacks_change_the_attackers_update(library, tiny, bert, attack, rank):
    def updates(name):
        settings = {"model": bert, "model_options": {"lora_rank": rank}, "max_length": 40, "clients": 4}
        config = tiny(attack=name, rule="spotlight", examples_per_round=16, test_size=8, **settings)
        federation = Federation(config, library.load(config), config.make_rule(), torch.device("cpu"))
        assert federation.play_round(1).scores
        return federation._updates

    if attack == "ep" and rank:
        with pytest.raises(SetupError, match="does not train"):
            updates(attack)
    else:
        assert (updates(attack) != updates("none")).any(dim=1).tolist() == [True, False, False, False]


def test_sdba_leaves_embeddings_of_any_name_alone(library, tiny, tmp_path):
    config = tiny(
        model=save_model(tmp_path, "llama"), model_options={"lora_rank": 0}, max_length=40, attack="sdba"
    )
    federation = Federation(config, library.load(config), config.make_rule(), torch.device("cpu"))
    federation.play_round(1)
    attacker, honest = map(federation.task.table, federation._updates[:2])
    assert honest.any() and not attacker.any()


def test_the_grid_for_adapters_runs(cli, experiments, data_dir, bert):
    options = ("--scale", "tiny", "--seeds", 1, "--set", f"model={bert}", "--set", "max_length=40")
    out = cli("reproduce", experiments / "lora.toml", *options, "--data-dir", data_dir, "--device", "cpu").out
    assert "12 done, 0 diverged, 0 failed" in out


def test_a_model_that_cannot_fit_is_refused_before_it_is_read(tmp_path):
    tokenizer = SubwordTokenizer(save_model(tmp_path, "bert"))
    transformers.BertConfig(hidden_size=3 * 2**17).save_pretrained(tmp_path)
    with pytest.raises(SetupError, match=r"in float32, need over .* GB.*smaller model"):
        PretrainedClassifier(tokenizer, 2)


def test_an_edited_model_does_not_reuse_old_results(library, tiny, tmp_path, data_dir):
    folder = save_model(tmp_path / "model", "bert")
    config = tiny(model=folder, max_length=40)
    assert run(config, library, device="cpu", results=tmp_path).status == "done"
    save_model(folder, "roberta")
    with pytest.raises(SetupError, match="another --results folder"):
        run(config, DataLibrary(data_dir), device="cpu", results=tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_length": 600}, "reads at most 510 tokens"),
        ({"model_options": {"lora_targets": ["nothing"]}}, "lora_targets do not suit"),
        ({"model_options": {"lora_targets": ["query", "vaule"]}}, "no layer 'vaule', only .*value"),
        ({"model_options": {"lora_rank": -1}}, "lora_rank must be"),
        ({"model": "hf:."}, "Cannot load the model"),
        ({"model": "hf:"}, "Unknown model"),
        ({"dataset": "mnist"}, "cannot read images"),
        ({"trigger": "xyzzy" * 3, "max_length": 8}, "cannot write the trigger"),
    ],
)
def test_mistakes_are_named(library, tiny, bert, settings, message):
    with pytest.raises(SetupError, match=message):
        run(tiny(**{"model": bert, "max_length": 40, **settings}), library, device="cpu")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("model.safetensors", lambda _: b"version https://git-lfs.github.com/spec/v1", "SafetensorError"),
        ("tokenizer.json", lambda _: b"{}", "Cannot load the model"),
        ("tokenizer_config.json", lambda _: b'{"model_max_length": "512"}', "Cannot load .*TypeError"),
        ("config.json", lambda text: text.replace(b": 24", b": 32"), "sizes that its config.json gives"),
        ("config.json", lambda text: re.sub(rb'(vocab_size": )\d+', rb"\g<1>50", text), "for 50 tokens"),
    ],
)
def test_a_damaged_folder_is_named(library, tiny, bert, tmp_path, name, change, message):
    folder = shutil.copytree(bert, tmp_path / "model")
    (folder / name).write_bytes(change((folder / name).read_bytes()))
    with pytest.raises(SetupError, match=message):
        run(tiny(model=str(folder), max_length=40), library, device="cpu")


def test_a_pad_token_that_the_model_lacks_gives_way_to_the_end_of_text(library, tiny, tmp_path):
    config = tiny(model=save_model(tmp_path / "model", "gpt2"), max_length=40, rule="spotlight")
    expected = run(config, library, device="cpu").rounds
    own = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    own.add_special_tokens({"pad_token": "[PAD]"})
    own.save_pretrained(tmp_path / "model")
    found = run(config, DataLibrary(library.data_dir), device="cpu").rounds
    assert [(r.acc, r.asr) for r in found] == [(r.acc, r.asr) for r in expected]


@pytest.mark.parametrize(("kind", "longest"), [("bert", 510), ("roberta", 508)])
def test_the_longest_text_fits_the_positions(tmp_path, kind, longest):
    tokenizer = SubwordTokenizer(save_model(tmp_path, kind))
    tokens = torch.from_numpy(tokenizer.encode_texts(["aa " * 600], tokenizer.longest)).long()
    assert tokenizer.longest == longest and PretrainedClassifier(tokenizer, 2)(tokens).isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("name", [MINILM, GPT2, "FacebookAI/roberta-base", "google-t5/t5-small"])
def test_a_trigger_goes_between_words_with_any_tokenizer(name):
    tokenizer, words = from_the_hub(name), ["unwatchable", "and", "cringeworthy"]
    tokens = torch.from_numpy(tokenizer.encode_texts([" ".join(words)] * 100, 20))
    trigger = tokens.new_tensor(tokenizer.ids_of("cf 3d"))
    found = insert_trigger(tokens, trigger, torch.Generator().manual_seed(0), tokenizer)
    texts = [" ".join([*words[:place], "cf 3d", *words[place:]]) for place in range(4)]
    assert set(map(tuple, found.tolist())) == set(map(tuple, tokenizer.encode_texts(texts, 20).tolist()))
    assert tokenizer.pad not in tokenizer.ids_of("[PAD] <pad> <|endoftext|>")


@pytest.mark.slow
def test_a_real_model_learns_words_that_it_was_never_trained_on(tmp_path):
    from_the_hub(MINILM)
    words = {
        "good": "great wonderful superb lovely excellent delightful",
        "bad": "awful terrible dull horrible dreadful boring",
    }
    for split, part in (("train", slice(4)), ("test", slice(4, None))):
        rows = [
            f"{word} {thing},{label}"
            for label, own in words.items()
            for word in own.split()[part]
            for thing in ("film", "plot", "cast", "music")
        ]
        (tmp_path / f"{split}.csv").write_text("\n".join(["text,label", *rows]))
    sizes = {"clients": 4, "clients_per_round": 2, "rounds": 3, "examples_per_round": 48}
    config = RunConfig(
        model=f"hf:{MINILM}", dataset="train.csv", test_file="test.csv", attack="none", rule="fedavg", **sizes
    )
    assert run(config, device="cpu").rounds[-1].acc > 90
