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
from ._table import Table, gather, scattered_positions, storable

TREE_COLUMNS = 15  # at most
_SAMPLE, _PROBES, _NEIGHBOURS = 2048, 64, 10
_UNDERESTIMATE = 1.1  # of the dimension, by a sample of that size
_WORTH_A_KERNEL = 4096  # results to merge; a client that merges fewer need not load compiled code


def _dimension(arrays: Sequence[np.ndarray], n_rows: int) -> float:
    """How many directions the rows really spread in, from how fast the distances to a sample's neighbours grow."""
    from scipy.spatial.distance import cdist

    sample = gather(Table.of(arrays), scattered_positions(n_rows, _SAMPLE))
    distances = cdist(sample[:_PROBES], sample)
    distances[distances == 0] = np.inf
    nearest = np.sort(distances)[:, :_NEIGHBOURS]
    nearest = nearest[np.isfinite(nearest[:, -1])]
    growth = np.log(nearest[:, -1:]) - np.log(nearest[:, :-1])
    return _UNDERESTIMATE * growth.size / growth.sum() if growth.any() else math.inf


def _tree_pays(metric: Metric, arrays: Sequence[np.ndarray]) -> bool:
    n_rows, d = sum(map(len, arrays)), arrays[0].shape[1]
    if metric.kind in (COSINE, INNER_PRODUCT) or metric.p < 1 or d > TREE_COLUMNS:
        return False
    if metric.kind > MANHATTAN:  # no screen
        return True
    # Measured on Gaussian rows: each further dimension takes six times the rows to beat the screen.
    most = 6 - (metric.kind == MANHATTAN) + max(math.log(n_rows / 10_000, 6), 0)
    narrow = arrays[0].itemsize < 4  # a float64 copy of many such columns would dwarf them
    return d <= most or (not narrow and n_rows > 2 * _SAMPLE and _dimension(arrays, n_rows) <= most)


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
    arrays = storable(arrays)
    if trees and _tree_pays(metric, arrays):
        from ._tree import TreeSearcher

        return TreeSearcher(arrays, metric)
    if metric.kind <= MANHATTAN and arrays[0].shape[1] <= MAX_COLUMNS:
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
