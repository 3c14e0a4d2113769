"""Which back ends can run here, and the choice between them."""

import os
from functools import cache
from importlib import import_module

import torch

from dimkrum.errors import BackendUnavailableError
from dimkrum.ops import native

BACKENDS = ("cuda", "triton", "cpu", "reference")


def triton_is_interpreted() -> bool:
    """Whether Triton runs its kernels on the CPU, as it does in tests without a GPU."""
    return os.environ.get("TRITON_INTERPRET") == "1"


@cache
def why_unavailable(backend: str) -> str | None:
    """The reason that `backend` cannot run on this machine, or None if it can."""
    try:
        if backend == "cpu":
            native.cpu_kernels("topk")
        elif backend == "cuda":
            kernels = native.load("topk", "cuda")
            return _why_no_gpu() or kernels.why_unusable() or None
        elif backend == "triton":
            import_module("triton")
            return None if triton_is_interpreted() else _why_no_gpu()
    except BackendUnavailableError as error:
        return str(error)
    except ImportError:
        return "Triton is not installed; it comes with CUDA builds of torch, or with the 'triton' extra"
    return None


def _why_no_gpu() -> str | None:
    if torch.cuda.is_available():
        return None
    return "torch sees no GPU" if torch.version.cuda else f"torch {torch.__version__} is built without CUDA"


def check_name(backend: object, gpu_backends: tuple[str, ...]) -> None:
    offered = ("auto", *gpu_backends, "cpu", "reference")
    if backend not in offered:
        raise ValueError(f"backend must be one of {', '.join(offered)}; got {backend!r}")


@cache
def choose(backend: str, device: torch.device, gpu_backends: tuple[str, ...] = ("triton",)) -> str:
    """Resolve "auto" for work on `device`, or check that a named back end can do it.

    `gpu_backends` are those that the operation has, best first. "auto" never gives the slow reference.
    """
    check_name(backend, gpu_backends)
    if backend == "reference":
        return backend
    if device.type not in ("cpu", "cuda"):
        raise BackendUnavailableError(f"no back end runs on {device.type} tensors; move them to the CPU")
    suited = gpu_backends if device.type == "cuda" else ("cpu",)
    reasons = []
    for name in suited if backend == "auto" else (backend,):
        reason = why_unavailable(name)
        if reason is None and name not in suited and not (name == "triton" and triton_is_interpreted()):
            reason = f"the updates are on {device}; move them, or pass device= to stream them to a GPU"
        if reason is None:
            return name
        reasons.append(f"backend {name!r} cannot run: {reason}")
    raise BackendUnavailableError("; ".join(reasons))
