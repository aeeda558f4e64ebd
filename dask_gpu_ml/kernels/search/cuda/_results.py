"""The functions of the CPU's `_results`, for CuPy arrays. CuPy's sorts are stable."""

import cupy
import numpy as np

from ....device import Array


def merge_nearest(a_keys: Array, a_rows: Array, b_keys: Array, b_rows: Array, k: int) -> tuple[Array, Array, Array]:
    keys, rows = cupy.concatenate([a_keys, b_keys], axis=1), cupy.concatenate([a_rows, b_rows], axis=1)
    queries, by_row = cupy.arange(len(keys))[:, None], rows.argsort(axis=1)
    picks = by_row[queries, keys[queries, by_row].argsort(axis=1)[:, :k]]
    return keys[queries, picks], rows[queries, picks], picks


def renumber(rows: Array, ends: np.ndarray, shifts: np.ndarray) -> Array:
    return rows + cupy.asarray(shifts)[cupy.searchsorted(cupy.asarray(ends), rows, "right")]


def sort_within(queries: Array, keys: Array, rows: Array, n_queries: int) -> tuple[Array, Array, Array]:
    order = rows.argsort()
    for values in (keys, queries):
        order = order[values[order].argsort()]
    starts = cupy.searchsorted(queries[order], cupy.arange(n_queries + 1, dtype=np.int64))
    return starts, keys[order], rows[order]
