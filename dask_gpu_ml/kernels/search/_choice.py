"""Picks the searcher for some rows, and the code for some results. The answers are the same whichever it is."""

import math
from collections.abc import Sequence
from types import ModuleType

import numpy as np

from ...device import Array, alongside, current_device, is_device_array, to_host
from . import _results
from ._bound import MAX_COLUMNS
from ._brute import BruteSearcher
from ._metric import COSINE, INNER_PRODUCT, MANHATTAN, Metric
from ._screen import ScreenSearcher
from ._searcher import Searcher

TREE_COLUMNS = 15  # at most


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
    return _code_for(a_keys).merge_nearest(a_keys, a_rows, b_keys, b_rows, k)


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
