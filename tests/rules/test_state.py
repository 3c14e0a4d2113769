"""Saved state, and calls that fail."""

import io
import os
import pickle

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

import dimkrum
from dimkrum.storage import load_state, replacing, save_state
from tests.rules.cases import (
    DEVICES,
    N,
    as_dicts,
    assert_identical,
    assert_same_round,
    every_rule,
    make,
    random_rows,
)


def play(rule, number, device="cpu"):
    x = random_rows(N + 1, seed=number, device=device)
    return rule(x[:N], [2**64 + 1, "1", 1, *range(10 + number, 7 + number + N)], x[N])


@every_rule()
@pytest.mark.parametrize("device", DEVICES)
def test_a_resumed_rule_continues_bit_for_bit(name, device, tmp_path):
    original, from_file, from_torch, buffer = make(name), make(name), make(name), io.BytesIO()
    for number in range(2):
        play(original, number, device)
    original.save(tmp_path / "state")
    torch.save(original.state_dict(), buffer)
    from_file.load(tmp_path / "state")
    from_torch.load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
    for number in range(2, 4):
        expected = play(original, number, device)
        assert_same_round(play(from_file, number, device), expected)
        assert_same_round(play(from_torch, number, device), expected)
    assert_identical(from_file.state_dict(), original.state_dict())


def test_an_unseeded_rule_resumes_its_noise():
    original, resumed = dimkrum.DimKrum(), dimkrum.DimKrum()
    play(original, 0)
    resumed.load_state_dict(original.state_dict())
    assert_same_round(play(resumed, 1), play(original, 1))


@every_rule(but={"aaa"})
def test_a_failed_call_leaves_the_state_unchanged(name):
    rule, x, passes = make(name), random_rows(), []
    rule(x, global_weights=x[0])
    rule(x, global_weights=x[0], progress=lambda *_: passes.append(1))
    before = rule.state_dict()

    def interrupt_the_last_pass(*_):
        passes.pop()
        if not passes:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        rule(x, global_weights=x[0], progress=interrupt_the_last_pass)
    with pytest.raises(dimkrum.TooFewClientsError):
        rule(x * torch.nan, global_weights=x[0])
    assert_identical(rule.state_dict(), before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2"),
        ({"rule": "median"}, "of the rule 'median'"),
        ({"rounds": -1}, "rounds"),
        ({"key": "x"}, "key"),
        ({"state": []}, "does not suit"),
        ({"state": {"totals": {0: float("nan")}, "worst": 0.0}}, "remembered score"),
    ],
)
def test_a_foreign_or_damaged_state_is_refused_whole(change, message):
    rule = dimkrum.DimKrum()
    play(rule, 0)
    before = rule.state_dict()
    with pytest.raises(ValueError, match=message):
        rule.load_state_dict({**before, "rounds": 9, **change})
    assert_identical(rule.state_dict(), before)


@every_rule(only={"centered-clipping", "foolsgold-history"})
def test_remembered_vectors_are_not_applied_to_another_model(name):
    rule = make(name)
    rule(random_rows())
    with pytest.raises(ValueError, match="from those the rule remembers"):
        rule(as_dicts(random_rows()))


@every_rule(only={"centered-clipping", "foolsgold-history"})
def test_a_remembered_vector_that_was_cut_short_is_not_read(name):
    rule = make(name)
    rule(random_rows())
    rule.load_state_dict(tree_map_only(torch.Tensor, lambda flat: flat[:-1], rule.state_dict()))
    with pytest.raises(ValueError, match="wrong length"):
        rule(random_rows())


def test_files_keep_types_and_bits(tmp_path):
    tensors = [
        torch.tensor(1.5).bfloat16(),
        torch.zeros(0, 3),
        random_rows().T,
        torch.tensor([True]),
        torch.arange(9)[::2],
        torch.arange(9)[3::20],
    ]
    state = {
        1: (0.1, None, True),
        "1": [2**100, -(10**5000), "é\ud800", float("inf")],
        "dict": {"tensor": tensors},
    }
    save_state(tmp_path / "new" / "state", state)
    assert_identical(load_state(tmp_path / "new" / "state"), state)
    assert (tmp_path / "new" / "state").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("damage", ["truncated", "flipped", "empty", "pickle", "pickled array"])
def test_a_damaged_file_is_named(tmp_path, damage):
    path = tmp_path / "state.npz"
    save_state(path, torch.ones(1000))
    whole = path.read_bytes()
    contents = {
        "truncated": whole[:-100],
        "flipped": whole[:2000] + b"x" + whole[2001:],
        "pickle": pickle.dumps({}),
    }
    path.write_bytes(contents.get(damage, b""))
    if damage == "pickled array":
        np.savez(path, tree=np.array([{}]))
    with pytest.raises(ValueError, match=r"state\.npz is damaged"):
        load_state(path)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(ZeroDivisionError), replacing(tmp_path / "file") as partial:
        partial.write_text("new")
        raise ZeroDivisionError
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("create", [os.mkdir, os.mkfifo])
def test_only_a_regular_file_is_replaced(tmp_path, create):
    create(tmp_path / "state")
    with pytest.raises(ValueError, match="state is not a regular file"):
        dimkrum.DimKrum().save(tmp_path / "state")
    assert [path.is_file() for path in tmp_path.iterdir()] == [False]
