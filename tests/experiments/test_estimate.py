"""Which records a forecast of the running time goes by."""

import pytest
import torch

from dimkrum.simulation import RunConfig
from dimkrum.simulation.many_runs.estimate import estimate_seconds
from dimkrum.simulation.one_run.records import Record, describe_environment

CPU = torch.device("cpu")
RUN = RunConfig(precision="bfloat16")


def timed(seconds, config=RUN, **differences):
    environment = describe_environment(CPU) | differences
    return Record(config=config.describe(), data={}, attackers=[], environment=environment, seconds=seconds)


def estimate(*records):
    return estimate_seconds([RUN], records, CPU)[0]


def test_a_record_from_this_machine_scales_with_the_work_and_the_cores():
    assert estimate(timed(100)) == pytest.approx(100)
    assert estimate(timed(100, RunConfig(precision="bfloat16", rounds=10))) == pytest.approx(300)
    assert estimate(timed(100, threads=4 * torch.get_num_threads())) == pytest.approx(400)


@pytest.mark.parametrize("difference", [{"hardware": "another"}, {"simd": "another"}])
def test_records_from_another_processor_are_ignored(difference):
    assert estimate(timed(1e6, **difference)) == estimate()


def test_another_precision_counts_only_for_want_of_the_same():
    other = timed(900, RunConfig(precision="float32"))
    assert estimate(other) == pytest.approx(900)
    assert estimate(other, other, timed(100)) == pytest.approx(100)
