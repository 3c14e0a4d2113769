"""Folders as `save_pretrained` writes them: a model's or an adapter's weights, in one file or in shards."""

import json
import os
import re
import shutil
import stat
from collections import defaultdict
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from dimkrum.files.limits import check_index, check_json
from dimkrum.updates.arrays import Malformed, brief

MAX_SHARDS = 1024  # each takes a mapping, of which a process may have about 65,000
_MAX_NAME_BYTES = 255
_INDEX = ".index.json"
_SHARD_ENDINGS = (".safetensors", ".bin")
# For each kind of model, the stem that goes with each of those endings.
_STEMS = (("model", "pytorch_model"), ("adapter_model",) * 2, ("diffusion_pytorch_model",) * 2)
_ENTRIES = [  # in the order in which the libraries themselves look
    [f"{stem}{end}{index}" for stem, end in zip(stems, _SHARD_ENDINGS, strict=True) for index in ("", _INDEX)]
    for stems in _STEMS
]
_OTHER_WEIGHTS = re.compile(r"\.(pth?|ckpt|np[yz]|h5|msgpack|ot|onnx|onnx_data|gguf|tflite|mlmodel)$")


class WeightFiles(NamedTuple):
    index_file: Path | None
    keys: dict[Path, frozenset[str] | None]  # what the index puts in each file; None without an index


def find_shards(folder: Path, is_trusted: bool) -> WeightFiles:
    """The files of weights. Only a trusted folder may hold links to elsewhere, as the Hub's cache does."""
    kinds = ([folder / name for name in names if os.path.lexists(folder / name)] for names in _ENTRIES)
    entries = [found[0] for found in kinds if found]
    if not entries:
        os.listdir(folder)  # `lexists` hides that this server may not look
        raise Malformed("is a folder without weights, such as model.safetensors or adapter_model.safetensors")
    if len(entries) > 1:
        raise Malformed(
            f"holds both {entries[0].name} and {entries[1].name}: keep only the one that was trained"
        )
    entry = _checked(entries[0], is_trusted)
    if not entry.name.endswith(_INDEX):
        return WeightFiles(None, {entry: None})
    return WeightFiles(
        entry, {_checked(folder / name, is_trusted): keys for name, keys in _read_index(entry).items()}
    )


def _checked(path: Path, is_trusted: bool) -> Path:
    if not is_trusted and Path(os.path.realpath(path)).parent != Path(os.path.realpath(path.parent)):
        raise Malformed(f"has {brief(path.name)} as a link that leads outside the folder")
    if not path.exists():
        raise Malformed(f"lacks {brief(path.name)}")
    if not stat.S_ISREG(path.stat().st_mode):
        raise Malformed(f"has {brief(path.name)}, which is not a regular file")
    return path


def _read_index(path: Path) -> dict[str, frozenset[str]]:
    with path.open("rb") as file:
        check_index(size := os.fstat(file.fileno()).st_size)
        check_json(text := file.read(size))
    try:
        keys = defaultdict(set)
        for key, name in json.loads(text)["weight_map"].items():
            keys[name].add(key)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise Malformed(f"has a damaged {path.name}: it must be JSON with a weight_map") from None
    if not 0 < len(keys) <= MAX_SHARDS:
        raise Malformed(f"has an index of {len(keys):,} shards; it may have from 1 to {MAX_SHARDS:,}")
    for name in keys:
        is_plain = isinstance(name, str) and name.isprintable() and not {"/", "\\"}.intersection(name)
        if not (is_plain and name.endswith(_SHARD_ENDINGS) and len(name.encode()) <= _MAX_NAME_BYTES):
            raise Malformed(f"has an index that names {brief(name)}, which is no shard within the folder")
    return {name: frozenset(keys[name]) for name in sorted(keys)}


def companions(folder: Path) -> list[Path]:
    """What goes with the weights, such as configs and a tokenizer, relative to the folder.

    Other weights would be stale beside the new ones, so they stay behind, as do subfolders that hold any.
    """
    found, modules = [], folder / "modules.json"  # where sentence-transformers lists a model's parts
    for entry in sorted(entry for entry in folder.iterdir() if not entry.name.startswith(".")):
        inside = sorted(entry.rglob("*")) if entry.is_dir() else [entry]
        if not any(map(_is_weights, inside)):
            found += [path.relative_to(folder) for path in inside if path.is_file()]
        elif entry.is_dir() and modules.is_file() and json.dumps(entry.name).encode() in modules.read_bytes():
            raise ValueError(
                f"{str(entry)!r} is a part of the model with weights of its own, which the output would "
                f"lack: aggregate each part's file of weights by itself"
            )
    return found


def copy_companions(source: Path, target: Path) -> None:
    for name in companions(source):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, target / name)


def check_replaceable(target: Path, like: Path) -> None:
    """A folder is replaced whole, so it may hold nothing but weights and what the new one will have."""
    renewed = set(companions(like))
    if not target.exists():
        return
    if not target.is_dir():
        raise ValueError(f"{str(target)!r} is not a folder, so it is not replaced by one")
    for path in sorted(target.rglob("*")):
        is_model = path.parent == target and path.name.endswith((*_SHARD_ENDINGS, _INDEX))
        is_model &= path.name.startswith(tuple(chain(*_STEMS)))
        if not (is_model or path.relative_to(target) in renewed or (path.is_dir() and not path.is_symlink())):
            raise ValueError(
                f"{str(path)!r} would be lost when its folder is replaced: move it, or name a new folder"
            )


def _is_weights(path: Path) -> bool:
    name = path.name.lower()
    return name.endswith((*_SHARD_ENDINGS, _INDEX)) or bool(_OTHER_WEIGHTS.search(name))
