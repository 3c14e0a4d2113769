import pytest
import torch

from dimkrum import topk_distances
from dimkrum.cli import main
from dimkrum.errors import BackendUnavailableError
from dimkrum.ops import backends, native


def info(capsys):
    with pytest.raises(SystemExit) as exit_:
        main(["info"])
    assert exit_.value.code == 0
    return {line.split()[0]: line.split(None, 1)[1] for line in capsys.readouterr().out.splitlines()}


@pytest.fixture
def nothing_built(monkeypatch):
    def forget():
        for cached in (native.load, native.simd_levels, backends.why_unavailable, backends.choose):
            cached.cache_clear()

    monkeypatch.setattr(native, "import_module", lambda name: __import__("a_module_that_is_not_built"))
    forget()
    yield
    forget()


def test_info_names_the_simd_level_and_gives_reasons(capsys):
    lines = info(capsys)
    assert lines["cpu"].startswith(f"yes: {native.simd_levels()[0]}")
    if not torch.cuda.is_available():
        assert lines["cuda"].startswith("no: ")
        assert "GPU" in lines["cuda"] or "CUDA" in lines["cuda"] or "nvcc" in lines["cuda"]


def test_a_missing_extension_is_an_error_and_never_the_reference(nothing_built, capsys):
    assert "pip install ." in info(capsys)["cpu"]
    with pytest.raises(BackendUnavailableError, match="not built"):
        topk_distances(torch.ones(2, 3))
    assert topk_distances(torch.eye(2), backend="reference")[0, 1] == 1
