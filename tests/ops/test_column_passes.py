"""What holds for every primitive of dimkrum/ops/columns."""

import numpy as np
import pytest
import torch

from dimkrum import ops
from dimkrum.ops.columns import passes
from tests.backends import backend_fixture
from tests.distributions import make_updates
from tests.ops.column_cases import CUTOFFS, in_pieces, quiet_interpreter, stacked

backend = backend_fixture("triton")
pytestmark = quiet_interpreter


def ramp(matrix):
    return np.linspace(0.1, 0.4, matrix.n)


def mix_densely(matrix, **options):
    return [ops.mix(matrix, np.outer(ramp(matrix), ramp(matrix)), **options).dense().flatten()]


VECTORS = {
    "sum": lambda matrix, **options: ops.weighted_sum(matrix, ramp(matrix), **options),
    "noise": lambda matrix, **options: ops.mean(matrix, noise=ops.Noise(2.0, 9, exempt=(0,)), **options),
    "mix": mix_densely,
    "median": ops.median,
    "around": lambda matrix, **options: ops.mean_around_median(matrix, 2, **options),
    "masked": lambda matrix, **options: ops.trimmed_mean_or_origin(matrix, 1, 2, **options),
    "reversed": lambda matrix, **options: ops.mean_or_reverse(matrix, 2, **options),
    "corrected": lambda matrix, **options: ops.corrected_sum(matrix, ramp(matrix), CUTOFFS, **options),
}
REDUCTIONS = {
    "distances": ops.squared_distances,
    "products": lambda matrix, **options: ops.inner_products(matrix, 0, **options),
    "manhattan": ops.manhattan_distances,
    "with-one": lambda matrix, **options: ops.products_with(matrix, 0, **options),
    "agreement": lambda matrix, **options: ops.sign_agreement(matrix, matrix.d // 3, **options),
    "to-sum": lambda matrix, **options: ops.squared_distances_to(matrix, ramp(matrix), **options),
    "confidence": lambda matrix, **options: ops.residual_confidence(matrix, CUTOFFS, **options),
}


@pytest.fixture(params=[*VECTORS, *REDUCTIONS])
def primitive(request):
    def run(matrix, backend):
        if request.param in REDUCTIONS:
            return REDUCTIONS[request.param](matrix, backend=backend)
        return (
            torch.cat([flat.double() for flat in VECTORS[request.param](matrix, backend=backend)])
            .cpu()
            .numpy()
        )

    run.by_column, run.fits_lines = request.param in VECTORS, request.param in ("corrected", "confidence")
    return run


def skip_if_slow(primitive, backend):
    if backend.interpreted and primitive.fits_lines:
        pytest.skip("too slow for the interpreter")


def test_mixed_dtypes_match_the_reference_in_one_pass(backend, primitive, monkeypatch):
    skip_if_slow(primitive, backend)
    monkeypatch.setattr(passes, "non_finite_rows", None)
    x = make_updates("gaussian", 4, 300).to(backend.device)
    matrix = ops.Matrix.from_clients(
        [[row[:90].half(), row[90:97], row[97:200].double(), row[200:]] for row in x]
    )
    np.testing.assert_allclose(primitive(matrix, backend.name), primitive(matrix, "reference"), 1e-3, 1e-5)


@pytest.mark.parametrize("bad", [torch.nan, -torch.inf])
def test_rows_that_are_not_finite_are_named(backend, primitive, bad):
    x = make_updates("gaussian", 4, 3 if backend.interpreted else 333)
    x[1, 0] = x[3, -1] = bad
    for name in (backend.name, "reference"):
        with pytest.raises(ops.NonFiniteRows, match=r"rows \[1, 3\]") as raised:
            primitive(stacked(x, backend), name)
        assert raised.value.rows == [1, 3]


def test_float64_overflow_gives_a_finite_result_or_names_the_row(backend, primitive):
    x = make_updates("gaussian", 4, 3, torch.float64)
    x[2] = torch.tensor([1.7e308, -1.7e308, 1e200], dtype=torch.float64)
    try:
        assert np.isfinite(primitive(stacked(x, backend), backend.name)).all()
    except ops.NonFiniteRows as error:
        assert error.rows == [2]


def test_streaming_gives_the_in_memory_result(backend, primitive):
    skip_if_slow(primitive, backend)
    x = make_updates("gaussian", 4, 700 if backend.interpreted else 40_003)
    whole = in_pieces(x, backend)
    strided = [row.tensor_split((1, 4, 4, 70)) for row in x.T.contiguous().T]
    streamed = ops.Matrix.from_clients(strided).using(device=backend.device, max_memory=2**20)
    assert streamed.is_streamed and (backend.interpreted or len(list(streamed.blocks())) > 2)
    actual, expected = primitive(streamed, backend.name), primitive(whole, backend.name)
    np.testing.assert_allclose(actual, expected, rtol=0 if primitive.by_column else 1e-6)


def test_threads_and_repeats_change_no_bit(backend, primitive):
    if backend.interpreted:
        pytest.skip("the interpreter has one thread")
    matrix, threads = in_pieces(make_updates("gaussian", 4, 100_003), backend), torch.get_num_threads()
    results = []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(primitive(matrix, backend.name))
    finally:
        torch.set_num_threads(threads)
    assert np.array_equal(*results)


def test_a_matrix_without_columns(backend):
    matrix = stacked(torch.zeros(3, 0), backend)
    assert ops.median(matrix, backend=backend.name) == []
    assert ops.squared_distances(matrix, backend=backend.name).tolist() == [[0] * 3] * 3


@pytest.mark.gpu
@pytest.mark.slow
def test_offsets_past_two_to_the_31():
    d = 2**31 + 1000
    x = torch.zeros(3, d, dtype=torch.float16, device="cuda")
    x[:, -1] = torch.tensor([1.0, 2.0, 6.0])
    matrix = ops.Matrix.from_stacked(x)
    assert ops.mean(matrix)[0][-2:].tolist() == [0, 3] and ops.median(matrix)[0][-2:].tolist() == [0, 2]
    assert ops.squared_distances(matrix)[0].tolist() == [0, 1, 25]
    assert ops.squared_norms(matrix).tolist() == [1, 4, 36]
