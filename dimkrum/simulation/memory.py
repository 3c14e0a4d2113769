"""Refusing work that cannot fit, which the operating system would kill without a word."""

import os

import torch

from dimkrum.errors import SetupError


def check_fits(needed: int, device: torch.device, what_needs: str, remedy: str) -> None:
    if device.type == "cuda":
        available = torch.cuda.get_device_properties(device).total_memory
    elif hasattr(os, "sysconf"):
        available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        return
    if needed > available:
        raise SetupError(
            f"{what_needs} over {needed / 1e9:,.0f} GB, and the {device.type} has {available / 1e9:,.0f} GB. "
            + remedy
        )
