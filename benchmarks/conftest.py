from pathlib import Path

import pytest

from benchmarks import summary
from benchmarks.harness import Bench

ROWS = []


def pytest_addoption(parser):
    parser.addoption("--data-dir", type=Path, help="data sets, for the cases on real data")
    parser.addoption("--plot", type=Path, default=Path("build/benchmarks.png"), help="where the plot goes")
    parser.addoption("--seconds", type=float, default=0.5, help="time spent repeating each call")
    parser.addoption("--checkout", type=Path, help="another built checkout, to compare with")
    parser.addoption("--fail-on-miss", action="store_true", help="fail on a missed target, or on any skip")


def pytest_configure(config):
    config.option.benchmark_quiet = True  # the summary below replaces the plugin's table


@pytest.fixture
def bench(benchmark, pytestconfig):
    return Bench(benchmark, ROWS, pytestconfig.getoption("seconds"))


@pytest.fixture(scope="session")
def data_dir(pytestconfig):
    return pytestconfig.getoption("data_dir") or pytest.skip("pass --data-dir for the cases on real data")


def pytest_sessionfinish(session):
    config = session.config
    skipped = config.pluginmanager.get_plugin("terminalreporter").stats.get("skipped")
    missed = any("MISSED" in line for line in summary.table_lines(ROWS))
    if config.getoption("fail_on_miss") and (skipped or missed):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter, config):
    if ROWS:
        for line in summary.table_lines(ROWS):
            terminalreporter.write_line(line)
        summary.draw(ROWS, config.getoption("plot"))
        terminalreporter.write_line(f"\nplot: {config.getoption('plot')}")
