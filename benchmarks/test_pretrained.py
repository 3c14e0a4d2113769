"""A client's round of LoRA on SST-2, beside the loop that peft's users write. It downloads all-MiniLM-L6-v2.

The rival pads each batch to its longest text, in float32. Neither uses dropout, and the rival's texts are
tokenized beforehand.
"""

import pytest
import torch

from benchmarks.harness import DEVICES, Target
from dimkrum.simulation import DataLibrary, RunConfig
from dimkrum.simulation.one_run.tasks import make_task

MODEL, EXAMPLES = "sentence-transformers/all-MiniLM-L6-v2", 256


def peft_loop(config, texts, labels, device):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL)
    model = (
        peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=16)).to(device).eval()
    )
    size = config.batch_size
    batches = [
        tokenizer(texts[start : start + size], padding=True, return_tensors="pt").to(device)
        for start in range(0, len(texts), size)
    ]

    def train():
        optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], config.learning_rate)
        for batch, targets in zip(batches, labels.split(size), strict=True):
            model(**batch, labels=targets).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return train


@pytest.mark.parametrize("who", ["peft", "dimkrum"])
@pytest.mark.parametrize("batch_size", [16, 32])
@pytest.mark.parametrize("device", DEVICES)
def test_local_training(bench, data_dir, device, batch_size, who):
    config, library = (
        RunConfig(model=f"hf:{MODEL}", batch_size=batch_size, train_size=EXAMPLES),
        DataLibrary(data_dir),
    )
    task = make_task(config, library.load(config), 1, torch.device(device))
    case = f"LoRA on {EXAMPLES} texts, in batches of {batch_size}"
    if who == "peft":
        texts = list(library.read(config).train.sample(EXAMPLES).items)
        bench(case, "peft loop", peft_loop(config, texts, task.train.labels, device), device, role="rival")
        return
    batches = task.train[torch.arange(EXAMPLES).view(1, -1, batch_size)]

    def train():
        return task.trainer.train(task.initial_weights, batches.inputs, batches.labels, round_index=1)[0]

    before, after = (
        task.trainer.logits(task.initial_weights + step, task.train.inputs) for step in (0, train())
    )
    assert task.loss(after, task.train.labels) < task.loss(before, task.train.labels)
    bench(case, "dimkrum", train, device, target=Target(rival=2))
