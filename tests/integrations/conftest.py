from tests.experiments.conftest import cli  # noqa: F401
