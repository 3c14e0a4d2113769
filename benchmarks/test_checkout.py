"""The sweep's cases on a CPU, in turns with the built checkout that --checkout names."""

from statistics import median

import pytest
import torch

from benchmarks import cases, public_calls
from benchmarks.checkouts import THIS, serving
from benchmarks.conftest import ROWS
from benchmarks.harness import Row, Target
from benchmarks.test_many_clients import READS
from benchmarks.test_sweep import CPU_SWEEP, case_id

LEAST_TURNS = 3


@pytest.fixture(scope="module")
def servers(pytestconfig):
    other = pytestconfig.getoption("checkout") or pytest.skip("pass --checkout to compare with another")
    with serving(public_calls.__file__, THIS) as ours, serving(public_calls.__file__, other) as theirs:
        yield ours, theirs


@pytest.mark.parametrize("case", [*CPU_SWEEP, *READS], ids=case_id)
def test_no_call_is_slower(servers, request, case, tmp_path, pytestconfig):
    path = tmp_path / "updates.pt"
    torch.save(cases.inputs(request, case, "cpu")[1], path)
    for ask in servers:
        ask({"load": str(path)})
    path.unlink()
    has_usual_rho = case.rho == cases.Case.rho  # the other rules take none
    for name in public_calls.CALLS if has_usual_rho else ("distances", "DimKrum"):
        for ask in servers:
            ask({"call": name, "rho": case.rho})
        turns = []
        while len(turns) < LEAST_TURNS or (
            max(public_calls.TURN_SECONDS, *turns[0]) * len(turns) < pytestconfig.getoption("seconds")
        ):
            turns.append([ask({}) for ask in servers])
        ours, theirs = map(median, zip(*turns, strict=True))
        ROWS.append(Row(f"{case}, {name}", "cpu", "the other checkout", "floor", theirs, None, None))
        ROWS.append(Row(f"{case}, {name}", "cpu", "this one", "ours", ours, None, Target(floor=1.1)))
