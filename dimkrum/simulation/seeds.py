"""Every random draw of a run comes from (seed, round, purpose).

No draw depends on an earlier one. So runs that differ only in their rule or attack see the same
split, initial model and batches, and a resumed run needs no generator state.
"""

import hashlib

import torch

SETUP = 0
"""The round number of draws that are made before round 1."""


def derive_seed(seed: int, round_number: int, purpose: str) -> int:
    digest = hashlib.blake2b(f"{seed}/{round_number}/{purpose}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def make_generator(
    seed: int, round_number: int, purpose: str, device: torch.device | str = "cpu"
) -> torch.Generator:
    return torch.Generator(device).manual_seed(derive_seed(seed, round_number, purpose))
