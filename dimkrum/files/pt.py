"""`torch.save` files, memory-mapped.

`weights_only=True` stops a file from running code, but not from calling `bytearray(2**40)`, iterating over
a huge expanded tensor, or hashing an exponential nest of tuples. So the pickle is first traced, with the
kind of each value in place of the value, and goes to torch only if it builds nothing but dense tensors and
containers of them.
"""

import pickletools
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dimkrum.files.limits import check_index, check_unpacked
from dimkrum.files.npz import open_archive
from dimkrum.updates.arrays import Malformed, as_tensor, brief

MAX_PICKLE_STEPS = 2**22  # a tensor takes about 30

_NOT_WEIGHTS = "holds more than weights: save a state dict, a list of tensors or one tensor"
_GLOBALS = {
    "collections OrderedDict": "dict class",
    "torch._utils _rebuild_tensor_v2": "rebuilder",
    "torch._utils _rebuild_tensor_v3": "rebuilder",
    "torch._utils _rebuild_parameter": "rebuilder",
    "torch.storage UntypedStorage": "type",
    **{
        f"torch {name}": "type"
        for name, value in vars(torch).items()
        if isinstance(value, torch.dtype) or name.endswith("Storage")
    },
}
_LITERALS = {
    "BINUNICODE": "text",
    "EMPTY_DICT": "dict",
    "EMPTY_LIST": "list",
    "EMPTY_TUPLE": "empty tuple",
    **dict.fromkeys(
        ("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "NEWTRUE", "NEWFALSE", "NONE"), "scalar"
    ),
}
_ATOMS = {"text", "scalar", "type"}
_REUSABLE = {*_ATOMS, "dict class", "rebuilder", "tensor"}  # containers used twice can nest exponentially


def read_pt(path: Path, max_bytes: int) -> Any:
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            raise Malformed("is not in the zip format that torch.save has written since torch 1.6")
    with open_archive(path) as archive:
        for member in archive.infolist():
            if member.compress_type != zipfile.ZIP_STORED:  # mapping it would give the compressed bytes
                raise Malformed("was compressed after torch.save wrote it")
            if "/data/" not in member.filename:
                check_index(member.file_size)
    reader: Any = torch.PyTorchFileReader(str(path))  # torch's own: the pickle traced must be the one loaded
    if reader.has_record("byteorder") and reader.get_record("byteorder") != sys.byteorder.encode():
        raise Malformed("has another byte order than this machine")
    _trace(reader.get_record("data.pkl"))
    update = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    values = update.values() if isinstance(update, dict) else update
    for value in values if isinstance(update, (dict, list, tuple)) else [update]:
        if not isinstance(value, Tensor):
            raise Malformed(_NOT_WEIGHTS)
        check_unpacked(value.nbytes, max_bytes)  # a stride of 0 makes any shape out of one value
    return update


def _trace(pickled: bytes) -> None:
    stack: list[str] = []
    marks: list[int] = []
    memo: dict[Any, str] = {}
    for step, (operation, argument, _) in enumerate(pickletools.genops(pickled)):
        name, operands = operation.name, operation.stack_before
        if step == MAX_PICKLE_STEPS:
            raise Malformed("holds too many objects")
        if name == "PROTO":
            if argument != 2:
                raise Malformed(f"uses pickle protocol {argument}; weights_only reads torch's default, 2")
        elif name == "MARK":
            marks.append(len(stack))
        elif name in ("BINPUT", "LONG_BINPUT"):
            memo[argument] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET") and memo[argument] in _REUSABLE:
            stack.append(memo[argument])
        elif name == "GLOBAL":
            if argument not in _GLOBALS:
                raise Malformed(f"refers to {brief(str(argument).replace(' ', '.'))}, so it {_NOT_WEIGHTS}")
            stack.append(_GLOBALS[argument])
        elif name in _LITERALS:
            stack.append(_LITERALS[name])
        elif name != "STOP":
            if pickletools.markobject in operands:
                first = marks.pop() - operands.index(pickletools.markobject)
            else:
                first = len(stack) - len(operands)
            stack[first:] = [_kind_of_result(name, stack[first:])]


def _kind_of_result(operation: str, operands: list[str]) -> str:
    match operation, operands:
        case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3", _:
            return "flat tuple" if _ATOMS.issuperset(operands) else "tuple"
        case "BINPERSID", ["flat tuple"]:
            return "storage"
        case "REDUCE", ["rebuilder", "tuple"]:
            return "tensor"
        case ("REDUCE", ["dict class", "empty tuple"]) | ("BUILD", ["dict", "dict"]):
            return "dict"
        case "SETITEM" | "SETITEMS", ["dict", *pairs] if {"text"}.issuperset(pairs[::2]):
            return "dict"
        case "APPEND" | "APPENDS", ["list", *_]:
            return "list"
    raise Malformed(_NOT_WEIGHTS)


def write_pt(path: Path, update: Any) -> None:
    if isinstance(update, Mapping):
        update = {name: as_tensor(array) for name, array in update.items()}
    else:
        update = list(map(as_tensor, update)) if isinstance(update, (list, tuple)) else as_tensor(update)
    with path.open("wb") as file:  # given a path, torch would write the temporary name into the archive
        torch.save(update, file)
