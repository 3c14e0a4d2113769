import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dimkrum import ops
from dimkrum.ops.columns import passes, reference
from dimkrum.ops.context import launch_settings
from tests.backends import backend_fixture
from tests.distributions import DISTRIBUTIONS, make_updates
from tests.ops.column_cases import (
    assert_rounds_to,
    each_dtype,
    in_pieces,
    quiet_interpreter,
    stacked,
)

backend = backend_fixture("cuda", "triton")
pytestmark = quiet_interpreter


def draws(seed, d):
    return torch.from_numpy(reference.standard_normal(seed, np.arange(d)))


@each_dtype
def test_weighted_sum(backend, dtype):
    x = make_updates("gaussian", 11, 1100, dtype)
    weights = np.linspace(-1, 1, 11)
    result = ops.weighted_sum(in_pieces(x, backend), weights, backend=backend.name)
    assert result[0].dtype == dtype
    assert_rounds_to(result, torch.from_numpy(weights) @ x.double(), backend, slack=1e-14)


@settings(max_examples=8)
@given(st.sampled_from(sorted(DISTRIBUTIONS)), st.integers(1, 40), st.integers(1, 600), st.data())
def test_mean_of_any_rows(backend, distribution, n, d, data):
    x = make_updates(distribution, n, d)
    rows = data.draw(st.lists(st.integers(0, n - 1), min_size=1, unique=True))
    result = ops.mean(stacked(x, backend), rows, backend=backend.name)
    assert_rounds_to(result, x[rows].double().mean(0), backend, slack=1e-14 * x.abs().amax(0).double())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_value_and_midpoint_rounds_as_torch_does(backend, dtype):
    if backend.interpreted:
        pytest.skip("the interpreter rounds in its own way")
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    values = values[values.isfinite()].sort().values
    x = torch.stack((values[:-1], values[1:]))
    for weights in ([1.0, 0.0], [0.5, 0.5], [0.75, 0.25]):
        (result,) = ops.weighted_sum(stacked(x, backend), weights, backend=backend.name)
        assert torch.equal(result.cpu(), (torch.tensor(weights).double() @ x.double()).to(dtype))


@pytest.mark.parametrize("rows", [3, 100], ids=["as arguments", "uploaded"])
def test_launch_settings_change_no_sum(backend, rows):
    if backend.name != "cuda":
        pytest.skip("these are CUDA's settings")
    matrix, noise = in_pieces(make_updates("gaussian", rows, 5003), backend), ops.Noise(2.0, 1, exempt=(1,))
    (usual,) = ops.mean(matrix, noise=noise, backend="cuda")
    torch.testing.assert_close(usual, ops.mean(matrix, noise=noise, backend="reference")[0])
    with launch_settings(sum_threads=64):
        assert torch.equal(ops.mean(matrix, noise=noise, backend="cuda")[0], usual)


def test_a_tiny_weight_scales_a_huge_row(backend):
    x = torch.tensor([[3e38, -1e38], [1e-9, 2e-9]])
    result = ops.weighted_sum(stacked(x, backend), [1e-47, 1.0], backend=backend.name)
    assert_rounds_to(result, x[0].double() * 1e-47 + x[1], backend)


@each_dtype
def test_results_stay_finite(backend, dtype):
    largest = torch.finfo(dtype).max
    matrix = stacked(torch.tensor([[largest, -largest]] * 3, dtype=dtype), backend)
    (doubled,) = ops.weighted_sum(matrix, [1, 1, 0], check=False, backend=backend.name)
    assert doubled.tolist() == [largest, -largest]


def test_no_weight_gives_zeros(backend):
    matrix = stacked(torch.full((2, 5), torch.nan), backend)
    assert ops.weighted_sum(matrix, [0, 0], backend=backend.name)[0].tolist() == [0] * 5


@each_dtype
def test_adaptive_noise_follows_the_chosen_rows(backend, dtype):
    x, rows, seed = make_updates("gaussian", 12, 1100, dtype), [0, 1, 2, 3, 5, 6, 8, 9, 11], 2**64 - 5
    result = ops.mean(in_pieces(x, backend), rows, noise=ops.Noise(5.0, seed), backend=backend.name)
    std, mean = torch.std_mean(x[rows].double(), 0)
    assert_rounds_to(result, mean + 5 * std * draws(seed, 1100), backend, slack=2e-5 * std)


def test_the_spread_neither_cancels_nor_overflows(backend):
    x = torch.cat(
        (1000 + 1e-4 * make_updates("gaussian", 3, 200), 1e36 * make_updates("gaussian", 3, 200)), 1
    )
    weights = [1.0, -2.0, 1.0]
    result = ops.weighted_sum(stacked(x, backend), weights, noise=ops.Noise(1.0, 1), backend=backend.name)
    std = x.double().std(0)
    expected = torch.tensor(weights).double() @ x.double() + std * draws(1, 400)
    assert_rounds_to(result, expected, backend, slack=4e-6 * std)


def test_one_row_or_equal_rows_get_no_adaptive_noise(backend):
    x = make_updates("gaussian", 1, 50).repeat(3, 1)
    for rows in ([1], [0, 1, 2]):
        (result,) = ops.mean(stacked(x, backend), rows, noise=ops.Noise(5.0, 0), backend=backend.name)
        assert torch.equal(result.cpu(), x[0])


def test_fixed_noise_spares_exempt_tensors(backend):
    noise = ops.Noise(0.5, 7, adaptive=False, exempt=(0, 2, 3))
    result = ops.mean(in_pieces(torch.zeros(1, 700), backend), noise=noise, backend=backend.name)
    expected = 0.5 * draws(7, 700)
    expected[0] = expected[4:70] = 0
    assert_rounds_to(result, expected, backend, slack=2e-6 * (expected != 0))


def test_noise_past_column_two_to_the_32(backend):
    matrix = stacked(torch.zeros(1, 300), backend)
    matrix.first_column = first = 2**37 + 77
    result = ops.mean(matrix, noise=ops.Noise(1.0, 3, adaptive=False), backend=backend.name)
    assert_rounds_to(result, reference.standard_normal(3, first + np.arange(300)), backend, slack=4e-6)


def test_philox_gives_its_published_answers():
    counter = [np.array([word], np.uint64) for word in (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344)]
    words = reference.philox(tuple(counter), 0x299F31D0_A4093822)
    assert [int(word[0]) for word in words] == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


def test_draws_are_independent_standard_normals():
    count = 2**18
    z, next_seed = draws(0, count), draws(1, count)
    quantiles = torch.special.ndtr(z.sort().values)
    assert (quantiles - (torch.arange(count) + 0.5) / count).abs().max() < 1.63 / count**0.5  # KS at 1%
    for other in (next_seed, *(z.roll(lag) for lag in (1, 32, 64, 96, 128))):
        for power in (1, 2):
            assert torch.corrcoef(torch.stack((z, other)) ** power)[0, 1].abs() < 4 / count**0.5


@each_dtype
@pytest.mark.parametrize(("density", "other_kernel"), [(0.15, "dense_sums"), (0.9, "weighted_sums")])
def test_mix(backend, dtype, density, other_kernel, monkeypatch):
    if backend.name == "cuda" and other_kernel == "weighted_sums":
        pytest.skip("dense sums are Triton's")
    x, generator = make_updates("gaussian", 9, 600, dtype), np.random.default_rng(0)
    weights = generator.normal(size=(5, 9)) * (generator.random((5, 9)) < density)
    weights[3] = 0
    with monkeypatch.context() as patch:
        patch.setattr(passes.kernels_for(backend.name, torch.device(backend.device)), other_kernel, None)
        mixed = ops.mix(in_pieces(x, backend), weights, backend=backend.name)
    assert [len(tensor) for tensor in mixed.tensors(4)] == [1, 3, 0, 66, 530]
    expected = torch.from_numpy(weights) @ x.double()
    for row in range(5):
        assert_rounds_to(mixed.tensors(row), expected[row], backend, slack=1e-14)
    assert torch.equal(ops.mean(mixed, [2], backend=backend.name)[0], torch.cat(mixed.tensors(2)))


def test_bad_weights_and_rows_are_refused():
    matrix = ops.Matrix.from_stacked(torch.zeros(2, 3))
    for weights in ([1.0], [1.0, np.nan], [[1.0, 1.0]] * 2):
        with pytest.raises(ValueError, match="weights must"):
            ops.weighted_sum(matrix, weights)
    for rows in ([], [2], [-1]):
        with pytest.raises(ValueError, match="rows must"):
            ops.mean(matrix, rows)
