"""Search through the 8-bit screen, whose bound `_bound` derives."""

import functools
from collections.abc import Sequence

import numpy as np

from ...device import Array, split_range, thread_map
from ..memory import aligned_zeros, scratch
from ._cells import Cells, choose_cells, sample_positions
from ._copies import distinct_rows
from ._encode import Cell, Visitors, admit, centre_keys, encode_rows, normalise
from ._keys import Queries
from ._metric import COSINE, Metric
from ._results import Sink
from ._scan import Shortlists, scan_cell
from ._searcher import CpuSearcher
from ._table import Table, frozen, gather, storable
from ._tile import BIAS, PANEL

_BLOCK_BYTES = 1 << 15  # of codes that stay in the first-level cache while all queries pass
_BLOCK_PANELS = 8
_ASSIGN_ITEMS = 1 << 17


@functools.lru_cache(256)
def _scattered(n: int) -> np.ndarray:
    """``range(n)`` in an order that spreads any run of it. In sorted data, each block would beat the last."""
    return np.argsort(np.arange(n) * 0.6180339887498949 % 1)


class ScreenSearcher(CpuSearcher):
    def __init__(self, arrays: Sequence[np.ndarray], metric: Metric) -> None:
        self.arrays, self.metric, self.n_rows = storable(arrays), metric, sum(map(len, arrays))
        table = Table.of(self.arrays)
        rows, self.next_copy = distinct_rows(table)
        cells = choose_cells(self._points(gather(table, rows[sample_positions(len(rows))])), len(rows))
        members = [rows] if len(cells.centres) == 1 else self._assign(table, rows, cells)
        self.cells = [self._encode(table, *cell) for cell in zip(members, *cells, strict=True) if len(cell[0])]
        self.centres = np.array([cell.centre for cell in self.cells])

    def _points(self, rows: np.ndarray) -> np.ndarray:
        """The rows as the screen sees them, until this thread's next call."""
        if self.metric.kind != COSINE:
            return rows
        points = scratch("points", rows.shape, np.float64)
        normalise(rows, points)
        return points

    def _assign(self, table: Table, rows: np.ndarray, cells: Cells) -> list[np.ndarray]:
        blocks = split_range(len(rows), pieces=1 + len(rows) * max(table.columns, 128) // _ASSIGN_ITEMS)
        owners = thread_map(lambda b: cells.nearest(self._points(gather(table, rows[b]))).astype(np.uint8), blocks)
        owner = np.concatenate(owners)
        ends = np.bincount(owner, minlength=len(cells.centres)).cumsum()
        return np.split(rows[np.argsort(owner, kind="stable")], ends[:-1])

    def _encode(self, table: Table, rows: np.ndarray, centre: np.ndarray, unit: float) -> Cell:
        d = table.columns
        panels, steps = -(-len(rows) // PANEL), -(-d // 4)
        codes, terms = aligned_zeros((panels, steps, PANEL), np.int32), aligned_zeros((panels, 4, PANEL), np.float32)
        terms[-1, :BIAS] = np.nan

        def encode(own: slice) -> float:
            piece = Cell(codes[own], terms[own], rows[own.start * PANEL : own.stop * PANEL], centre, unit, 0.0)
            one_row = np.empty(d), np.empty(d, np.float32), np.zeros(steps, np.int32)
            return encode_rows(table, self.metric.kind, piece, *one_row)

        radius = max(thread_map(encode, split_range(panels, smallest=1 + 4096 // steps)))
        return Cell(codes, terms, rows, centre, float(unit), radius)

    def scan(self, block: Array, sink: Sink, share: int = 0, shares: int = 1) -> None:
        kind, table, queries = self.metric.kind, Table.of(self.arrays, self.next_copy), Queries.of(block)
        points, visitors = self._points(queries.rows), Visitors.of(*queries.rows.shape)
        k = 0 if len(sink.found_keys) else sink.keys.shape[1]
        lists = Shortlists.of(len(points), self.n_rows, table.columns, k)
        keys = np.empty((len(self.cells), len(points)))
        centre_keys(kind, points, frozen(self.centres), keys)
        at_home = keys.argmin(0) == np.arange(len(self.cells))[:, None]
        # Each query's nearest cell first: what it finds there lets it skip others.
        for wanted in (at_home, ~at_home):
            for c in np.flatnonzero(wanted.any(1)):
                cell = Cell._make([*map(frozen, self.cells[c][:4]), *self.cells[c][4:]])
                if count := admit(kind, cell, points, queries.norms, keys[c], sink.keys, wanted[c], visitors):
                    size = self._block_panels
                    blocks = _scattered(-(-len(cell.codes) // size))
                    mine = blocks[(blocks + c) % shares == share]
                    scan_cell(table, kind, cell, queries, visitors, count, lists, sink, mine, size)

    @property
    def _block_panels(self) -> int:
        return min(max(1, _BLOCK_BYTES // self.cells[0].codes[0].nbytes), _BLOCK_PANELS)
