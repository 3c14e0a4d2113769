import io
import json
import os
import sys
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import dimkrum
from dimkrum import files
from dimkrum.files import limits
from dimkrum.files.npy import npy_bytes, view_npy
from tests.integrations.client_files import ENDINGS, MAPPED, NAMED, reason_for, sample
from tests.integrations.models import assert_same


def npy_header(shape, descr="<f4"):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": descr, "fortran_order": False, "shape": shape})
    return header.getvalue()


def write_safetensors(path, header, data=b"", padding=None):
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8 + (padding or 0))
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


@pytest.mark.parametrize(
    ("ending", "their_writer", "their_reader"),
    [
        (
            ".safetensors",
            lambda path, u: save_file({k: torch.tensor(v) for k, v in u.items()}, path),
            load_file,
        ),
        (".npz", lambda path, u: np.savez(path, **u), lambda path: dict(np.load(path))),
        (".npz", lambda path, u: np.savez_compressed(path, **u), lambda path: dict(np.load(path))),
        (".pth", lambda path, u: torch.save({k: torch.tensor(v) for k, v in u.items()}, path), torch.load),
        (".npy", np.save, np.load),
    ],
)
def test_formats_agree_with_their_own_libraries(tmp_path, ending, their_writer, their_reader):
    path, update = tmp_path / f"client{ending}", sample(ending)
    their_writer(path, update)
    assert_same(files.load(path), update)
    path.unlink()
    files.save(path, update)
    assert_same(their_reader(path), update)
    assert [entry.name for entry in tmp_path.iterdir()] == [path.name]
    (tmp_path / "plain").touch()
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("ending", MAPPED)
def test_files_are_mapped_privately_and_hold_no_descriptor(tmp_path, ending):
    path = tmp_path / f"client{ending}"
    files.save(path, sample(ending))
    before, descriptors = path.read_bytes(), len(os.listdir("/proc/self/fd"))
    update = files.load(path)
    assert len(os.listdir("/proc/self/fd")) == descriptors
    tensor = update if ending == ".npy" else update["0.weight"]
    spans = [
        line.split()[0] for line in Path("/proc/self/maps").read_text().splitlines() if str(path) in line
    ]
    assert any(
        int(low, 16) <= tensor.data_ptr() < int(high, 16) for low, high in (s.split("-") for s in spans)
    )
    tensor.zero_()
    assert path.read_bytes() == before


@pytest.mark.parametrize("name", ["dim-krum", "multi-krum", "median", "trimmed-mean", "fedavg"])
def test_files_of_mixed_formats_give_the_result_in_memory(tmp_path, name):
    paths = {client: tmp_path / f"{client}{NAMED[client % 3]}" for client in range(7)}
    for client, path in paths.items():
        files.save(path, sample(path.suffix, client))
    updates, rejected = files.load_clients(paths)
    assert not rejected
    expected = dimkrum.make_rule(name)([sample(".pt", client) for client in paths], final=True)
    assert_same(dimkrum.make_rule(name)(updates.values(), list(updates), final=True).update, expected.update)


@pytest.mark.parametrize(
    "array",
    [
        np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        np.arange(6, dtype=">f4"),
        np.array(3),
        np.zeros((0, 4), np.float16),
        np.array([True, False]),
    ],
)
@pytest.mark.parametrize("version", [(1, 0), (2, 0)])
def test_npy_layouts(tmp_path, array, version):
    with (tmp_path / "a.npy").open("wb") as file:
        np.lib.format.write_array(file, array, version)
    assert np.array_equal(files.load(tmp_path / "a.npy"), array)
    assert np.array_equal(np.load(io.BytesIO(npy_bytes(array))), array)
    assert view_npy(npy_bytes(array)).shape == array.shape


def test_only_files_that_need_a_copy_count_against_the_limit(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(100, "=f4"))
    assert len(files.load(tmp_path / "a.npy", max_bytes=10)) == 100
    np.save(tmp_path / "a.npy", np.ones(100, np.dtype("f4").newbyteorder()))
    assert "unpacks to 400 bytes" in reason_for(tmp_path / "a.npy", max_bytes=10)


def test_ties_and_awkward_keys_can_be_saved(tmp_path):
    shared = torch.rand(3)
    update = {"file": shared, "allow_pickle": shared, "a/b.npy": torch.rand(2, 3).T}
    for ending in NAMED:
        files.save(tmp_path / f"out{ending}", update)
        assert_same(files.load(tmp_path / f"out{ending}"), update)


def test_safetensors_of_any_dtype_and_shape_are_the_librarys(tmp_path):
    dtypes = torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.bool
    shapes = (), (0, 3), (5,), (3, 1, 2)
    tensors = {f"{dtype} {shape}": torch.randn(shape).to(dtype) for dtype in dtypes for shape in shapes}
    save_file(tensors, path := tmp_path / "a.safetensors")
    loaded = files.load(path)
    torch.testing.assert_close(dict(loaded), load_file(path), rtol=0, atol=0)
    assert all(own.untyped_storage().nbytes() == own.nbytes for own in loaded.values())  # as when saved again


def test_unpadded_safetensors_header_gives_aligned_tensors(tmp_path):
    header = {"w": {"dtype": "F32", "shape": [3], "data_offsets": [0, 12]}}
    write_safetensors(tmp_path / "a.safetensors", header, np.arange(3, dtype="f4").tobytes(), padding=1)
    tensor = files.load(tmp_path / "a.safetensors")["w"]
    assert tensor.tolist() == [0, 1, 2] and tensor.data_ptr() % 4 == 0


@pytest.mark.parametrize("ending", ENDINGS)
def test_every_truncation_is_refused(tmp_path, ending):
    path = tmp_path / f"client{ending}"
    files.save(path, sample(ending))
    whole = path.read_bytes()
    for length in [*range(14), *range(14, len(whole), 61), len(whole) - 1]:
        path.write_bytes(whole[:length])
        reason_for(path)


@pytest.mark.parametrize("ending", ENDINGS)
@given(edits=st.lists(st.tuples(st.floats(0, 1, exclude_max=True), st.integers(0, 255)), min_size=1))
def test_a_damaged_file_never_ends_the_round(tmp_path, ending, edits):
    paths = {client: tmp_path / f"{client}{ending}" for client in range(3)}
    for client, path in paths.items():
        files.save(path, sample(ending, client))
    data = bytearray(paths[0].read_bytes())
    for where, value in edits:
        data[int(where * len(data))] = value
    paths[0].write_bytes(data)
    updates, _ = files.load_clients(paths)
    assert {1, 2} <= set(dimkrum.Median()(updates.values(), list(updates)).selected)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (npy_header((10**12,)) + bytes(16), "is truncated"),
        (npy_header((2,)) + bytes(16), "is too long"),
        (npy_header((-2, -2)) + bytes(16), "damaged .npy header"),
        (npy_header((0, 2**70)), "damaged .npy header"),
        (npy_header((2,), "|O") + bytes(16), "never unpickled"),
        (npy_header((2,), "<c8") + bytes(16), "unsupported dtype complex64"),
        (npy_header((10**12,), "|V0"), "unsupported dtype"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff{", "damaged .npy header"),
        (b"\x93NUMPY\x01\x00\xd0\x07" + b"(" * 199 + b"-" * 1801, "damaged .npy header"),
        (b"<html>502 Bad Gateway</html>", "not in the .npy format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_lying_npy_headers(tmp_path, content, reason):
    (tmp_path / "a.npy").write_bytes(content)
    assert reason in reason_for(tmp_path / "a.npy")
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("w.npy", content)
    assert reason in reason_for(tmp_path / "a.npz")


def test_lying_safetensors_headers(tmp_path):
    path = tmp_path / "a.safetensors"
    for shape, offsets in (([10**12], [0, 8]), ([10**12], [0, 4 * 10**12]), ([2], [8, 0])):
        write_safetensors(
            path, {"\x1b[2J": {"dtype": "F32", "shape": shape, "data_offsets": offsets}}, bytes(8)
        )
        assert "damaged" in reason_for(path)
    path.write_bytes((2**26).to_bytes(8, "little") + b"{}")
    assert "bytes of names and shapes" in reason_for(path)
    path.write_text("version https://git-lfs.github.com/spec/v1")
    assert "not in the safetensors format" in reason_for(path)


def test_zip_bombs_are_refused_before_they_unpack(tmp_path):
    paths = {client: tmp_path / f"{client}.npz" for client in range(6)}
    for client in range(3):
        files.save(paths[client], sample(".npz", client))
    np.savez_compressed(paths[3], w=np.zeros(2**25, np.uint8))
    data = bytearray(paths[3].read_bytes())
    size_at = data.rindex(b"PK\x01\x02") + 24
    data[size_at : size_at + 4] = (200).to_bytes(4, "little")
    paths[4].write_bytes(data)
    with zipfile.ZipFile(paths[5], "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("w.npy", npy_bytes(np.zeros(3)))
    tracemalloc.start()
    updates, rejected = files.load_clients(paths)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert list(updates) == [0, 1, 2] and peak < 2**22
    assert "unpacks to 33,554,560 bytes" in rejected[3] and "CRC" in rejected[4]
    assert "compressed in a way" in rejected[5]
    assert not files.load_clients({3: paths[3]})[1]  # a model of that size is fine
    assert files.load_clients({3: paths[3]}, like=paths[0])[1]


def test_an_archive_with_a_huge_or_ambiguous_index_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        for number in range(300):
            archive.writestr(f"{number:060000}", b"")
    assert "bytes of names and shapes" in reason_for(tmp_path / "a.npz")
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("w", npy_bytes(np.zeros(3)))
        archive.writestr("w.npy", npy_bytes(np.ones(3)))
    assert "two entries of one name" in reason_for(tmp_path / "a.npz")


@pytest.mark.parametrize("ending", NAMED)
def test_a_file_may_not_hold_more_tensors_than_its_limit_pays_for(tmp_path, monkeypatch, ending):
    monkeypatch.setattr(limits, "ENTRY_BYTES", limits.MAX_INDEX_BYTES // 100)
    paths = {count: tmp_path / f"{count}{ending}" for count in (10, 90, 1000)}
    for count, path in paths.items():
        files.save(path, {str(name): torch.ones(0) for name in range(count)})
    assert list(files.load_clients(paths)[0]) == [10, 90]
    assert "too many tensors" in reason_for(paths[1000], max_bytes=2**20)


@pytest.mark.parametrize(
    ("header", "reason"),
    [
        ({"w": {"dtype": "F32", "shape": [0] * 65, "data_offsets": [0, 0]}}, "more than 64 dimensions"),
        ({"w": {"dtype": "F32", "shape": [0] * 10**6, "data_offsets": [0, 0]}}, "too many"),
        ({"w": {"dtype": "F32", "shape": [0], "data_offsets": [0, 0], "x": [[[[[]]]]] * 10**5}}, "too many"),
        ({"__metadata__": dict.fromkeys(map(str, range(30_000)), "")}, "too many"),
        ({"w": {"dtype": "F32", "shape": [0, 2**63, 2**63], "data_offsets": [0, 0]}}, "damaged"),
        ({"w": {"dtype": "Cannot allocate memory (12)", "shape": [], "data_offsets": [0, 0]}}, "damaged"),
    ],
)
def test_costly_safetensors_headers(tmp_path, header, reason):
    write_safetensors(tmp_path / "a.safetensors", header)
    assert reason in reason_for(tmp_path / "a.safetensors", max_bytes=2**20)


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("in_place", [False, True])
def test_a_huge_file_is_neither_copied_nor_mapped(tmp_path, ending, in_place):
    paths = {client: tmp_path / f"{client}{ending}" for client in range(3)}
    for path in paths.values():
        files.save(path, sample(ending))
    os.truncate(paths[0], 2**28)
    updates, rejected = files.load_clients(paths, in_place=in_place)
    assert list(updates) == [1, 2] and "has 268,435,456 bytes; the limit is" in rejected[0]


def test_archive_entries_that_overlap_or_point_outside(tmp_path):
    for name, change in (("overlap", {"compress_size": 10**6}), ("outside", {"header_offset": 2**62})):
        with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
            archive.writestr("w.npy", npy_bytes(np.zeros(3)))
            for field, value in change.items():
                setattr(archive.infolist()[0], field, value)
        assert name in reason_for(tmp_path / "a.npz")


def test_foreign_and_missing_files(tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "pipe.npy")
    (tmp_path / "notes.txt").write_text("hello")
    assert "not a regular file" in reason_for(tmp_path / "pipe.npy")
    assert "does not end in" in reason_for(tmp_path / "notes.txt")
    with pytest.raises(FileNotFoundError):
        files.load(tmp_path / "absent.npy")
    files.save(tmp_path / "a.safetensors", sample(".safetensors"))
    monkeypatch.setitem(sys.modules, "safetensors.torch", None)
    with pytest.raises(dimkrum.MissingExtraError, match="'files' extra"):
        files.load_clients({0: tmp_path / "a.safetensors"})


@pytest.mark.parametrize(
    ("name", "update"),
    [
        ("a.npy", {"w": torch.ones(1)}),
        ("a.npz", torch.ones(1)),
        ("a.safetensors", [torch.ones(1)]),
        ("a.npz", {"w": torch.ones(1).bfloat16()}),
    ],
)
def test_a_format_that_cannot_hold_the_update_leaves_the_old_file(tmp_path, name, update):
    (tmp_path / name).write_text("old")
    with pytest.raises(ValueError, match=r"use .* or \.pt"):
        files.save(tmp_path / name, update)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
