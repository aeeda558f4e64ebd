"""Computes ranking keys (see `_metric`) from the original values: no fast-math, no fused multiply-add."""

from typing import Any, NamedTuple

import numpy as np

from ..compile import inner, kernel
from ..memory import scratch
from ._intrinsics import SUM_LANES, max_gap, pointer, sum_gaps, sum_products, sum_squared_gaps
from ._metric import CHEBYSHEV, EUCLIDEAN, INNER_PRODUCT, MANHATTAN, MINKOWSKI, ZERO_NORM, Metric
from ._table import FLOAT32, FLOAT64, widen


class Queries(NamedTuple):
    rows: np.ndarray  # float64
    norms: np.ndarray  # squared
    scratch: np.ndarray  # one row's worth

    @classmethod
    def of(cls, block: Any) -> "Queries":
        rows = scratch("queries", block.shape, np.float64)
        rows[:] = block.toarray() if hasattr(block, "toarray") else block
        return cls(rows, squared_norms(rows), np.empty(rows.shape[1]))


@kernel()
def _squared_norms(rows: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(rows)):
        row = pointer(rows[i].ctypes.data, np.float64)
        out[i] = sum_products(row, row, rows.shape[1])


def squared_norms(rows: np.ndarray) -> np.ndarray:
    out = np.empty(len(rows))
    _squared_norms(rows, out)
    return out


@inner()
def cosine_key(product: float, row_norm: float, query_norm: float) -> float:
    if row_norm < ZERO_NORM or query_norm < ZERO_NORM:
        return 0.0
    return 0.0 - (product / row_norm) * (abs(product) / query_norm)


@inner()
def _folded_key(kind: int, x: Any, q: Any, n: int, query_norm: float, ahead: int) -> float:
    if kind == EUCLIDEAN:
        return sum_squared_gaps(x, q, n, ahead)
    if kind == MANHATTAN:
        return sum_gaps(x, q, n, ahead)
    if kind == CHEBYSHEV:
        return max_gap(x, q, n)
    product = sum_products(x, q, n, ahead)
    return 0.0 - product if kind == INNER_PRODUCT else cosine_key(product, sum_products(x, x, n), query_norm)


@inner()
def screened_key(
    kind: int, dtype: int, address: int, q: Any, n: int, query_norm: float, scratch: int, ahead: int
) -> float:
    """The key of the row at ``address``, for any metric but minkowski and haversine. It fetches the row ``ahead``."""
    if dtype == FLOAT32:
        return _folded_key(kind, pointer(address, np.float32), q, n, query_norm, ahead)
    if dtype != FLOAT64:
        widen(dtype, address, pointer(scratch, np.float64), n)
        address = scratch
    return _folded_key(kind, pointer(address, np.float64), q, n, query_norm, ahead)


@inner()
def _minkowski_key(x: Any, q: Any, n: int, p: float) -> float:
    """Overwrites ``x``. A small whole power is taken by multiplying, which every device rounds alike."""
    if p == 3:
        for j in range(n):
            gap = abs(x[j] - q[j])
            x[j] = gap * gap * gap
    elif p == 4:
        for j in range(n):
            square = (x[j] - q[j]) * (x[j] - q[j])
            x[j] = square * square
    else:
        for j in range(n):
            x[j] = abs(x[j] - q[j]) ** p
    for j in range(SUM_LANES, n):
        x[j % SUM_LANES] += x[j]
    for half in (4, 2, 1):
        for j in range(half, min(2 * half, n)):
            x[j - half] += x[j]
    return x[0] if n else 0.0


@inner()
def key(metric: Metric, dtype: int, address: int, q: Any, n: int, query_norm: float, scratch: int) -> float:
    """The key of the row at ``address`` for the float64 query at ``q``. ``scratch`` has room for a row."""
    if metric.kind < MINKOWSKI:
        return screened_key(metric.kind, dtype, address, q, n, query_norm, scratch, address)
    x = pointer(scratch, np.float64)
    widen(dtype, address, x, n)
    if metric.kind == MINKOWSKI:
        return _minkowski_key(x, q, n, metric.p)
    north, east = np.sin(0.5 * (x[0] - q[0])), np.sin(0.5 * (x[1] - q[1]))
    return north * north + np.cos(x[0]) * np.cos(q[0]) * (east * east)
