"""Updates that are mapped, strided, or on the host while a GPU works give the in-memory result."""

import numpy as np
import pytest
import torch

import dimkrum
from dimkrum.ops import matrix, staging
from dimkrum.rules import make_rule
from tests.distributions import make_updates
from tests.rules.cases import make

N, D, BUDGET = 7, 120_011, 2**20
RULES = [
    ("dim-krum", {"seed": 1}),
    ("quorum-krum", {}),
    ("krum", {}),
    ("multi-krum", {}),
    ("bulyan", {"f": 1}),
    ("median", {}),
    ("trimmed-mean", {"f": 2}),
    ("fedavg", {}),
    ("invariant", {}),
    ("rlr", {}),
    ("dnc", {"seed": 1}),
]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def x():
    return make_updates("heavy-tailed", N, D)


@pytest.fixture
def staged(monkeypatch):
    """The bytes of each buffer that was filled."""
    sizes, fill = [], matrix.Matrix._fill
    monkeypatch.setattr(
        matrix.Matrix, "_fill", lambda self, out, *rest: sizes.append(out.nbytes) or fill(self, out, *rest)
    )
    return sizes


def assert_same_round(result, expected):
    assert result.selected == expected.selected
    assert result.scores == pytest.approx(expected.scores, rel=1e-6)
    assert torch.equal(torch.as_tensor(result.update).cpu(), expected.update.cpu())


@pytest.mark.parametrize(("name", "options"), RULES)
def test_mapped_files_are_read_in_place_with_progress(x, name, options, tmp_path, monkeypatch, staged):
    monkeypatch.setattr(matrix, "PROGRESS_BYTES", 2**19)
    for client, row in enumerate(x):
        np.save(tmp_path / f"{client}.npy", row.numpy())
    mapped, reports = [np.load(tmp_path / f"{client}.npy", mmap_mode="r") for client in range(N)], []
    result = make_rule(name, **options)(mapped, progress=lambda done, total: reports.append(done / total))
    assert_same_round(result, make_rule(name, **options)(x))
    assert not staged
    assert reports[0] < 0.5
    assert reports[-1] == 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "options"), RULES)
def test_strided_updates_are_copied_a_little_at_a_time(x, name, options, device, staged):
    x = x.to(device)
    result = make_rule(name, **options)(x.T.contiguous().T, max_memory=BUDGET)
    assert len(staged) > 1
    assert max(staged) <= BUDGET // 4
    assert_same_round(result, make_rule(name, **options)(x))


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "options"), RULES)
def test_host_updates_stream_through_a_gpu(x, name, options, staged):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = make_rule(name, **options)(list(x), device="cuda", max_memory=BUDGET)
    assert 0 < torch.cuda.max_memory_allocated() - before <= BUDGET
    assert len(staged) > 1
    assert result.update.is_cpu
    assert_same_round(result, make_rule(name, **options)(x.cuda()))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda", "triton"])
@pytest.mark.parametrize("rho", [1e-3, 0.3])
def test_streamed_distances_have_the_same_bits(x, backend, rho, staged):
    distances = dimkrum.topk_distances(x, rho, backend=backend, device="cuda", max_memory=BUDGET)
    assert len(staged) > 1
    assert torch.equal(distances, dimkrum.topk_distances(x, rho))


@pytest.mark.gpu
def test_streaming_works_with_a_gpu_as_the_default_device(x, staged):
    with torch.device("cuda"):
        result = dimkrum.Median()(x, device="cuda")
    assert staged
    assert_same_round(result, dimkrum.Median()(x))


def test_aaa_reads_each_tensor_within_the_budget(x, staged):
    make("aaa")(x.T.contiguous().T, max_memory=BUDGET)
    assert len(staged) > 1
    assert max(staged) <= BUDGET // 4


def test_only_the_strided_tensors_are_copied(monkeypatch):
    clients = [[torch.randn(50, 40), torch.randn(30, 20, 10)] for _ in range(3)]
    expected, copied = dimkrum.topk_distances(clients, rho=0.01), set()
    clients[1][1] = clients[1][1].permute(2, 0, 1).contiguous().permute(1, 2, 0)
    monkeypatch.setattr(
        matrix,
        "copy_range",
        lambda source, *rest: copied.add(source.data_ptr()) or staging.copy_range(source, *rest),
    )
    assert torch.equal(dimkrum.topk_distances(clients, rho=0.01), expected)
    assert copied == {clients[1][1].data_ptr()}


@pytest.mark.parametrize(("start", "count"), [(0, 120), (7, 1), (7, 100), (30, 60), (119, 1)])
def test_any_range_of_a_strided_tensor(start, count):
    source, out = torch.arange(240.0).view(6, 10, 4).permute(2, 1, 0)[:, ::2], torch.empty(count)
    staging.copy_range(source, start, out)
    assert torch.equal(out, source.flatten()[start : start + count])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_memory": 1000}, ValueError, "max_memory must be at least"),
        ({"max_memory": "1GB"}, TypeError, "max_memory must be a whole number"),
        ({"device": "meta"}, ValueError, "device=meta"),
    ],
)
def test_bad_placement_is_named(x, options, error, message):
    with pytest.raises(error, match=message):
        dimkrum.topk_distances(x, **options)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_columns_past_two_to_the_31(device):
    """Tensors of zeros share their memory, so that the model is large and the test is not."""
    zeros, last = torch.zeros(2**24, dtype=torch.bfloat16, device=device), torch.arange(8.0, device=device)
    clients = [[zeros] * 129 + [(last * scale).bfloat16()] for scale in (0, 1)]
    assert dimkrum.ops.topk.topk_distances(matrix.Matrix.from_clients(clients), k=4)[0, 1] == 5.5
