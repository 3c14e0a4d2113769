"""Running a command where only loopback exists, for frameworks that call other hosts as they start."""

import os
import subprocess
from pathlib import Path

import pytest

_LOOPBACK_ONLY = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
_NO_TELEMETRY = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def run_offline(command, home, timeout):
    """Run `command` in a network namespace of its own, with `home` as its home, or skip the test."""
    try:
        subprocess.run([*_LOOPBACK_ONLY, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs a network namespace (Linux, with unshare and ip)")
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # without it, Ray asks cloud metadata addresses
    environment = {
        **os.environ,
        **_NO_TELEMETRY,
        "HOME": str(home),
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    return subprocess.run(
        [*_LOOPBACK_ONLY, *map(str, command)],
        env=environment,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
