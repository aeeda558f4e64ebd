"""Measures every row, for metrics that have no screen."""

from collections.abc import Sequence

import numpy as np

from ...device import Array
from ..compile import kernel
from ._keys import Queries, key
from ._metric import Metric
from ._results import Sink, offer
from ._searcher import CpuSearcher
from ._table import Table, address_of, doubles, storable

_BLOCK_BYTES = 1 << 15  # of rows that stay in the first-level cache while all queries pass


@kernel()
def _measure(table: Table, metric: Metric, queries: Queries, sink: Sink, start: int, stop: int) -> None:
    scratch, step = queries.scratch.ctypes.data, max(_BLOCK_BYTES // table.row_bytes, 1)
    for first in range(start, stop, step):
        for query in range(len(queries.rows)):
            q, norm = doubles(queries.rows[query]), queries.norms[query]
            for row in range(first, min(first + step, stop)):
                found = key(metric, table.dtype, address_of(table, row), q, table.columns, norm, scratch)
                if found <= sink.keys[query, 0]:
                    offer(sink, query, found, row, table.next_copy)


class BruteSearcher(CpuSearcher):
    def __init__(self, arrays: Sequence[np.ndarray], metric: Metric) -> None:
        self.arrays, self.metric, self.n_rows = storable(arrays), metric, sum(map(len, arrays))

    def scan(self, block: Array, sink: Sink, share: int = 0, shares: int = 1) -> None:
        start, stop = (self.n_rows * i // shares for i in (share, share + 1))
        _measure(Table.of(self.arrays), self.metric, Queries.of(block), sink, start, stop)
