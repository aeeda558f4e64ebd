"""What every searcher offers, and how those on the CPU spread a search over blocks of queries and threads."""

import functools
import itertools
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from ...device import Array, resources, split_range, thread_map, to_host
from ..memory import result_array
from ._metric import Metric
from ._results import Sink, merge_nearest

_BLOCK_BYTES = 1 << 22  # of a block's float64 queries and heaps, to stay in cache
_ROOM = 1_000_000  # for the rows that a block finds within its limits
_WORTH_A_THREAD = 1 << 19  # pairs of query and row


class Searcher(ABC):
    """Rows are numbered through the arrays that it was built from. Queries must be finite."""

    metric: Metric
    arrays: list[Array]
    n_rows: int

    @abstractmethod
    def nearest(self, queries: Array, k: int, limits: Array) -> tuple[Array, Array]:
        """Keys and rows, sorted: each query's best ``k <= n_rows`` with keys up to its limit, then (inf, NO_ROW)."""

    @abstractmethod
    def within(self, queries: Array, limits: Array) -> tuple[Array, Array, Array]:
        """Query, key and row of every pair whose key is at most the query's limit, in any order."""

    def __sizeof__(self) -> int:
        return _nbytes(list(vars(self).values()))


def _nbytes(value: Any) -> int:
    if isinstance(value, list | tuple):
        return sum(map(_nbytes, {id(item): item for item in value}.values()))
    if hasattr(value, "indices"):  # a sparse matrix
        return value.data.nbytes + value.indices.nbytes
    return getattr(value, "nbytes", 0)


class CpuSearcher(Searcher):
    largest_block = 1020  # queries
    divisible = True  # whether `scan` can take a share of the rows

    @abstractmethod
    def scan(self, block: Array, sink: Sink, share: int = 0, shares: int = 1) -> None:
        """Offer the sink every row that it may want, out of one of ``shares`` even shares of the rows."""

    def in_order(self, queries: Array, limits: np.ndarray) -> tuple[Array, np.ndarray, np.ndarray]:
        """Both in the order in which they are best taken, and the places that they came from."""
        return queries, limits, np.arange(len(limits))

    def _blocks(self, queries: Array, k: int) -> tuple[list[slice], int]:
        """Blocks of queries, and into how many shares the rows are cut so that few queries still fill the threads."""
        m, d = queries.shape
        threads = min(resources().threads, 1 + m * self.n_rows // _WORTH_A_THREAD)
        row_bytes = 16 * k + (0 if hasattr(self.arrays[0], "indptr") else 8 * d)
        size = max(min(self.largest_block, _BLOCK_BYTES // row_bytes), 24 if row_bytes < _BLOCK_BYTES else 1)
        if self.divisible and m < 12 * threads and m <= size:
            return [slice(0, m)], threads
        return split_range(m, pieces=threads * -(-m // (size * threads)) or 1), 1

    def nearest(self, queries: Array, k: int, limits: Array) -> tuple[Array, Array]:
        queries, limits, places = self.in_order(to_host(queries), to_host(limits))
        blocks, shares = self._blocks(queries, k)
        found = [tuple(result_array((len(limits), k), t) for t in (np.float64, np.int64)) for _ in range(shares)]

        def search(job: tuple[slice, int]) -> None:
            block, share = job
            sink = Sink.of(limits[block], k)
            self.scan(queries[block], sink, share, shares)
            sink.write(found[share][0], found[share][1], places[block])

        thread_map(search, itertools.product(blocks, range(shares)))
        keys, rows = functools.reduce(lambda a, b: merge_nearest(a[0], a[1], b[0], b[1], k)[:2], found)
        return keys, rows

    def within(self, queries: Array, limits: Array) -> tuple[Array, Array, Array]:
        queries, limits, places = self.in_order(to_host(queries), to_host(limits))
        blocks, shares = self._blocks(queries, 1)
        counts = [0]

        def search(job: tuple[slice, int]) -> tuple[Array, ...]:
            """A block that finds far more than any before it is searched again, with room for all."""
            block, share = job
            room = 1 + min(len(limits[block]) * self.n_rows, max(_ROOM, 3 * max(counts) // 2))
            sink = Sink.of(limits[block], room=room)
            self.scan(queries[block], sink, share, shares)
            counts.append(count := int(sink.n_found[0]))
            if count > room:
                return search(job)
            which = places[block][sink.found_queries[:count]]
            return which, sink.found_keys[:count].copy(), sink.found_rows[:count].copy()

        found = thread_map(search, itertools.product(blocks, range(shares)))
        which, keys, rows = map(np.concatenate, zip(*found, strict=True))
        return which, keys, rows
