"""The aggregators of other libraries. Asking for one that is not installed skips the test."""

import sys
from importlib.util import find_spec, module_from_spec

import pytest


def flower():
    return pytest.importorskip("flwr.server.strategy.aggregate")


def byzfl():
    # The package's own __init__ imports torchvision, which its aggregators do not need.
    if "byzfl" not in sys.modules and (spec := find_spec("byzfl")):
        sys.modules["byzfl"] = module_from_spec(spec)
    return pytest.importorskip("byzfl.aggregators")
