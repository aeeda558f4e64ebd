"""Picks the searcher for some rows, and the code for some results. The answers are the same whichever it is."""

import math
from collections.abc import Sequence
from types import ModuleType

import numpy as np

from ...device import Array, alongside, current_device, is_device_array, namespace, to_host
from . import _results
from ._bound import MAX_COLUMNS
from ._brute import BruteSearcher
from ._metric import COSINE, INNER_PRODUCT, MANHATTAN, Metric
from ._screen import ScreenSearcher
from ._searcher import Searcher

TREE_COLUMNS = 15  # at most
_WORTH_A_KERNEL = 4096  # results to merge; a client that merges fewer need not load compiled code


def _tree_pays(metric: Metric, n_rows: int, d: int) -> bool:
    if metric.kind in (COSINE, INNER_PRODUCT) or metric.p < 1:
        return False
    if metric.kind > MANHATTAN:  # no screen
        return d <= TREE_COLUMNS
    # Measured on Gaussian rows, the worst for a tree: each further column takes six times the rows to beat the screen.
    return d + (metric.kind == MANHATTAN) <= 6 + max(math.log(n_rows / 10_000, 6), 0)


def build_searcher(arrays: Sequence[Array], metric: Metric, trees: bool = True) -> Searcher:
    """A searcher for the rows of ``arrays``: at least one row, all finite. It keeps the arrays where it can."""
    sparse = any(hasattr(array, "indptr") for array in arrays)
    if not sparse and arrays[0].shape[1] <= MAX_COLUMNS and current_device() == "cuda":
        from .cuda import CudaSearcher

        return CudaSearcher(arrays, metric)
    arrays = [to_host(array) for array in arrays]
    if sparse:
        from ._sparse import SparseSearcher

        return SparseSearcher(arrays, metric)
    n_rows, d = sum(map(len, arrays)), arrays[0].shape[1]
    if trees and _tree_pays(metric, n_rows, d):
        from ._tree import TreeSearcher

        return TreeSearcher(arrays, metric)
    if metric.kind <= MANHATTAN and d <= MAX_COLUMNS:
        return ScreenSearcher(arrays, metric)
    return BruteSearcher(arrays, metric)


def merge_nearest(a_keys: Array, a_rows: Array, b_keys: Array, b_rows: Array, k: int) -> tuple[Array, Array, Array]:
    """The best k of two sorted results, beside the first: keys, rows, and the columns of ``[a, b]`` they came from."""
    b_keys, b_rows = alongside(b_keys, a_keys), alongside(b_rows, a_keys)
    if not is_device_array(a_keys) and a_keys.size + b_keys.size > _WORTH_A_KERNEL:
        return _results.merge_nearest(a_keys, a_rows, b_keys, b_rows, k)
    xp = namespace(a_keys)
    keys, rows = xp.concatenate([a_keys, b_keys], axis=1), xp.concatenate([a_rows, b_rows], axis=1)
    queries, by_row = xp.arange(len(keys))[:, None], rows.argsort(axis=1)
    picks = by_row[queries, xp.argsort(keys[queries, by_row], axis=1, kind="stable")[:, :k]]
    return keys[queries, picks], rows[queries, picks], picks


def renumber(rows: Array, ends: np.ndarray, shifts: np.ndarray) -> Array:
    """Adds ``shifts[i]`` to rows that ``i`` of the sorted ``ends`` are at or below. It may reuse a searcher's array."""
    return _code_for(rows).renumber(rows, ends, shifts)


def sort_within(queries: Array, keys: Array, rows: Array, n_queries: int) -> tuple[Array, Array, Array]:
    """Flat results grouped by query and sorted: where each query's run starts, the keys and the rows."""
    return _code_for(keys).sort_within(queries, keys, rows, n_queries)


def _code_for(array: Array) -> ModuleType:
    if not is_device_array(array):
        return _results
    from . import cuda

    return cuda
