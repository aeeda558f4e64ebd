"""Keeps, sorts and merges what a search finds. Everything here orders by (key, row)."""

from typing import NamedTuple

import numpy as np

from ..compile import inner, kernel
from ..memory import result_array, scratch
from ._intrinsics import prefetch
from ._table import frozen

NO_ROW = np.iinfo(np.int64).max  # fills the places for which no neighbour was found
_LONG_RUN = 64  # results of one query, beyond which NumPy's vectorised sort repays a call
_AHEAD = 4  # queries whose places in the result are on their way to the cache


class Sink(NamedTuple):
    """Takes either each query's k best rows, or all rows within its limit.

    Either way ``keys[query, 0]`` is the largest key still wanted.
    """

    keys: np.ndarray  # (queries, k), each a max-heap
    rows: np.ndarray
    free: np.ndarray  # each heap's places that are still unused: the first ones
    found_keys: np.ndarray  # these three are flat, and empty in a search for the k best
    found_rows: np.ndarray
    found_queries: np.ndarray
    n_found: np.ndarray  # even those for which there was no room

    @classmethod
    def of(cls, limits: np.ndarray, k: int = 1, room: int = 0) -> "Sink":
        """Its arrays are this thread's scratch: the next sink takes them over."""
        flat = (scratch(f"found {i}", (room,), dtype) for i, dtype in enumerate((np.float64, np.int64, np.int64)))
        keys, rows = scratch("keys", (len(limits), k), np.float64), scratch("rows", (len(limits), k), np.int64)
        keys[:], rows[:] = limits[:, None], NO_ROW
        return cls._make([keys, rows, np.full(len(limits), k), *flat, np.zeros(1, np.int64)])

    def write(self, keys: np.ndarray, rows: np.ndarray, places: np.ndarray) -> None:
        """Ends a search for the k best: each query's go, sorted, to its place in ``keys`` and ``rows``."""
        _arrange(self.keys, self.rows, self.keys.argsort(axis=1), keys, rows, places)  # NumPy's sort is vectorised


@inner()
def _before(key: float, row: int, other_key: float, other_row: int) -> bool:
    return (key < other_key) | ((key == other_key) & (row < other_row))


@inner()
def _sift_down(keys: np.ndarray, rows: np.ndarray, size: int, hole: int, key: float, row: int) -> None:
    while 2 * hole + 1 < size:
        child = 2 * hole + 1
        right = min(child + 1, size - 1)
        child += _before(keys[child], rows[child], keys[right], rows[right])
        if not _before(key, row, keys[child], rows[child]):
            break
        keys[hole], rows[hole] = keys[child], rows[child]
        hole = child
    keys[hole], rows[hole] = key, row


@inner(forceinline=True)
def offer(sink: Sink, query: int, key: float, row: int, next_copy: np.ndarray) -> None:
    """Offer a row, and then its copies for as long as they are taken."""
    keys, rows = sink.keys[query], sink.rows[query]
    while row >= 0 and _before(key, row, keys[0], rows[0]):
        if len(sink.found_keys):
            at = min(sink.n_found[0], len(sink.found_keys) - 1)
            sink.found_keys[at], sink.found_rows[at], sink.found_queries[at] = key, row, query
            sink.n_found[0] += 1
        else:
            sink.free[query] = hole = max(sink.free[query] - 1, 0)  # filling from the leaves up is linear in k
            _sift_down(keys, rows, len(keys), hole, key, row)
        row = next_copy[row] if len(next_copy) else -1


@inner()
def _sort(keys: np.ndarray, rows: np.ndarray) -> None:
    for hole in range(len(keys) // 2 - 1, -1, -1):
        _sift_down(keys, rows, len(keys), hole, keys[hole], rows[hole])
    for last in range(len(keys) - 1, 0, -1):
        key, row = keys[last], rows[last]
        keys[last], rows[last] = keys[0], rows[0]
        _sift_down(keys, rows, last, 0, key, row)


@inner()
def _settle_ties(keys: np.ndarray, rows: np.ndarray) -> None:
    """For keys that are in order."""
    first = 0
    for j in range(1, len(keys) + 1):
        if j == len(keys) or keys[j] != keys[first]:
            if j - first > 1:
                _sort(keys[first:j], rows[first:j])
            first = j


@kernel(_nrt=False)
def _sort_runs(keys: np.ndarray, rows: np.ndarray, starts: np.ndarray) -> None:
    """The keys of long runs must be in order already."""
    for i in range(len(starts) - 1):
        run = slice(starts[i], starts[i + 1])
        if starts[i + 1] - starts[i] > _LONG_RUN:
            _settle_ties(keys[run], rows[run])
        else:
            _sort(keys[run], rows[run])


@kernel(_nrt=False)
def _arrange(
    heap_keys: np.ndarray,
    heap_rows: np.ndarray,
    order: np.ndarray,
    all_keys: np.ndarray,
    all_rows: np.ndarray,
    places: np.ndarray,
) -> None:
    """``order`` is that of the keys, in which ties are not settled."""
    for i in range(len(places)):
        if i + _AHEAD < len(places):
            for j in range(0, order.shape[1] + 7, 8):
                prefetch(all_keys[places[i + _AHEAD]].ctypes.data + 8 * j)
                prefetch(all_rows[places[i + _AHEAD]].ctypes.data + 8 * j)
        keys, rows = all_keys[places[i]], all_rows[places[i]]
        for j in range(len(keys)):
            keys[j], rows[j] = heap_keys[i, order[i, j]], heap_rows[i, order[i, j]]
        _settle_ties(keys, rows)
        for j in range(len(keys)):
            keys[j] = np.inf if rows[j] == NO_ROW else keys[j]


@kernel()
def _merge(
    a_keys: np.ndarray, a_rows: np.ndarray, b_keys: np.ndarray, b_rows: np.ndarray, out: tuple[np.ndarray, ...]
) -> None:
    keys, rows, picks = out
    width = a_keys.shape[1]
    for i in range(len(keys)):
        a = b = 0
        for j in range(keys.shape[1]):
            at_a, at_b = min(a, width - 1), min(b, b_keys.shape[1] - 1)
            first = _before(a_keys[i, at_a], a_rows[i, at_a], b_keys[i, at_b], b_rows[i, at_b])
            first = (first & (a == at_a)) | (b != at_b)
            keys[i, j] = a_keys[i, at_a] if first else b_keys[i, at_b]
            rows[i, j] = a_rows[i, at_a] if first else b_rows[i, at_b]
            picks[i, j] = a if first else width + b
            a += first
            b += not first


def merge_nearest(
    a_keys: np.ndarray, a_rows: np.ndarray, b_keys: np.ndarray, b_rows: np.ndarray, k: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The best k of two sorted results: keys, rows, and the columns of ``[a, b]`` that they came from."""
    shape = len(a_keys), min(k, a_keys.shape[1] + b_keys.shape[1])
    out = result_array(shape, np.float64), result_array(shape, np.int64), result_array(shape, np.int32)
    _merge(*(frozen(np.ascontiguousarray(array)) for array in (a_keys, a_rows, b_keys, b_rows)), out)
    return out


@kernel(_nrt=False)
def _renumber(rows: np.ndarray, ends: np.ndarray, shifts: np.ndarray) -> None:
    for i in range(len(rows)):
        run, span = 0, len(shifts)
        while span > 1:  # a bisection without branches
            run += (ends[run + span // 2 - 1] <= rows[i]) * (span // 2)
            span -= span // 2
        rows[i] += shifts[run]


def renumber(rows: np.ndarray, ends: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    _renumber(rows.reshape(-1), ends, shifts)
    return rows


def sort_within(
    queries: np.ndarray, keys: np.ndarray, rows: np.ndarray, n_queries: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Flat results grouped by query and sorted: where each query's run starts, the keys and the rows."""
    order = np.argsort(queries.astype(np.min_scalar_type(n_queries)), kind="stable")  # a radix sort, if narrow
    starts = np.concatenate([[0], np.cumsum(np.bincount(queries, minlength=n_queries))])
    long = np.flatnonzero(np.diff(starts) > _LONG_RUN)
    for start, stop in zip(starts[long].tolist(), starts[long + 1].tolist(), strict=True):
        run = order[start:stop]
        run[:] = run[keys[run].argsort()]
    keys, rows = keys[order], rows[order]
    _sort_runs(keys, rows, starts)
    return starts, keys, rows
