"""`renumber` and `sort_within` of the CPU's results, for CuPy arrays. CuPy's sorts are stable."""

import cupy
import numpy as np

from ....device import Array


def renumber(rows: Array, ends: np.ndarray, shifts: np.ndarray) -> Array:
    return rows + cupy.asarray(shifts)[cupy.searchsorted(cupy.asarray(ends), rows, "right")]


def sort_within(queries: Array, keys: Array, rows: Array, n_queries: int) -> tuple[Array, Array, Array]:
    order = rows.argsort()
    for values in (keys, queries):
        order = order[values[order].argsort()]
    starts = cupy.searchsorted(queries[order], cupy.arange(n_queries + 1, dtype=np.int64))
    return starts, keys[order], rows[order]
