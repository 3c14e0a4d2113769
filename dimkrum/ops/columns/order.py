"""Order statistics down each column. Each is the mean, taken in float64, of a window of the sorted column."""

from dimkrum.ops.columns.arguments import Window
from dimkrum.ops.columns.passes import kernels_for, map_checked
from dimkrum.ops.matrix import Matrix, Vector


def median(matrix: Matrix, *, lower: bool = False, check: bool = True, backend: str = "auto") -> Vector:
    """For even n, the mean of the two middle values, or the `lower` of them."""
    return _window_mean(matrix, Window((matrix.n - 1) // 2, 1 if lower else 2 - matrix.n % 2), check, backend)


def trimmed_mean(matrix: Matrix, trim: int, *, check: bool = True, backend: str = "auto") -> Vector:
    """The mean without the `trim` lowest and the `trim` highest values."""
    check_trim(trim, matrix.n)
    return _window_mean(matrix, Window(trim, matrix.n - 2 * trim), check, backend)


def mean_around_median(matrix: Matrix, count: int, *, check: bool = True, backend: str = "auto") -> Vector:
    """The mean of the `count` values nearest the median. Of two that are equally near, the lower is kept."""
    if not 1 <= count <= matrix.n:
        raise ValueError(f"count must be from 1 to the {matrix.n} rows; got {count}")
    return _window_mean(matrix, Window(None, count), check, backend)


def check_trim(trim: int, n: int) -> None:
    if not 0 <= 2 * trim < n:
        raise ValueError(f"trim must be from 0 to {(n - 1) // 2} for {n} rows; got {trim}")


def _window_mean(matrix: Matrix, window: Window, check: bool, backend: str) -> Vector:
    kernels = kernels_for(backend, matrix.device)
    # Triton compiles these in, and cannot branch on a NumPy integer.
    window = Window(None if window.first is None else int(window.first), int(window.length))
    return map_checked(
        matrix,
        backend,
        lambda block, out, alarm: kernels.window_mean(matrix, block, window, out, alarm),
        check=check,
    )
