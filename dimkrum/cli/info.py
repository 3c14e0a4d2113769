"""`dimkrum info`: what works on this machine, and why the rest does not."""

import platform
from importlib.util import find_spec
from typing import Annotated

import torch
import typer

import dimkrum
from dimkrum.cli.terminal import say
from dimkrum.ops import backends, native
from dimkrum.ops.self_check import compare_with_reference

_EXTRAS = {
    "files": "safetensors",
    "experiments": "pyarrow",
    "hub": "datasets",
    "paraphrase": "OpenAttack",
    "ray": "ray",
    "pretrained": "peft",
    "flower": "flwr",
    "nvflare": "nvflare",
}


def info(
    check: Annotated[
        bool, typer.Option("--check", help="Also compare each back end with the reference, on its device.")
    ] = False,
) -> None:
    """Say which back ends work here, and why the others do not."""
    say(f"dimkrum {dimkrum.__version__}, torch {torch.__version__}, Python {platform.python_version()}")
    for backend in backends.BACKENDS:
        reason = backends.why_unavailable(backend)
        say(f"  {backend:<10} " + (f"no: {reason}" if reason else f"yes: {_describe(backend)}"))
    for label, wanted in (("installed", True), ("not installed", False)):
        if names := [extra for extra, module in _EXTRAS.items() if (find_spec(module) is not None) == wanted]:
            say(f"Extras {label}: {', '.join(names)}")
    working = [
        name for name in backends.BACKENDS if name != "reference" and not backends.why_unavailable(name)
    ]
    if check and not (working and all(list(map(_check, working)))):
        raise typer.Exit(1)


def _check(backend: str) -> bool:
    verdicts = dict(compare_with_reference(backend))
    faults = {name: fault for name, fault in verdicts.items() if fault}
    say(f"Check of {backend}: {len(verdicts) - len(faults)} of {len(verdicts)} results match the reference")
    for name, fault in faults.items():
        say(f"  FAILED, {name}: {fault}")
    return not faults


def _describe(backend: str) -> str:
    if backend == "cpu":
        return f"{native.simd_levels()[0]}, {torch.get_num_threads()} threads"
    if backend == "reference":
        return "plain PyTorch, used only when asked for by name"
    if backend == "triton" and backends.triton_is_interpreted():
        return "in its interpreter, since TRITON_INTERPRET is set"
    return "in the tests' emulator" if backends.runs_on_host(backend) else torch.cuda.get_device_name()
