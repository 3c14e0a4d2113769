"""Drives the GPU trainer on CPU tensors, and compiles each kernel for an H100 in place of running it."""

from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from dimkrum.simulation.training import Constraints, TrainingSettings
from dimkrum.simulation.training.gpu import GpuTrainer
from tests.simulation.training_cases import random_batches, small_model

launch = triton.JITFunction.run


def compile_only(kernel, *arguments, warmup, **options):
    assert launch(kernel, *arguments, warmup=True, **options).asm["cubin"]
    print(kernel.fn.__name__)


def main():
    triton.JITFunction.run = compile_only
    h100 = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    triton.runtime.driver.set_active(h100)
    tokens, labels = random_batches(0, clients=1, steps=1)
    for name, precision in (("textcnn", "bfloat16"), ("bigru", "float64"), ("bilstm", "float32")):
        trainer = GpuTrainer(small_model(name), 1, TrainingSettings(precision=precision), "cpu")
        weights = trainer.initial_weights()
        constraints = {0: Constraints(anchor=weights, penalty=1.0)} if name == "bigru" else None
        trainer.train(weights, tokens, labels, round_index=0, constraints=constraints)
        trainer.tune_rows(weights, [3], tokens[0], labels[0], learning_rate=0.01)
        trainer.logits(weights, tokens[0, 0])


if __name__ == "__main__":
    main()
