"""Codes a cell's rows into panels, and the queries that visit the cell into groups."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..compile import inner, kernel
from ..memory import scratch
from ._bound import (
    LEVELS,
    SMALLEST_UNIT,
    cell_floor,
    centre_floor,
    encode_for_minima,
    encode_for_products,
    excess_sign,
    limit_of,
    reach,
    residual,
)
from ._intrinsics import pointer, sum_gaps, sum_products, sum_squared_gaps
from ._metric import COSINE, INNER_PRODUCT, MANHATTAN, ZERO_NORM
from ._table import Table, address_of, doubles, widen
from ._tile import (
    BIAS,
    GROUP,
    LIMIT,
    NORM,
    PANEL,
    QUERY_LEVELS,
    QUERY_SCALE,
    QUERY_SPREAD,
    SCALE,
    SPREAD,
)

_NORM_UNDERFLOW = 2.0**-500


class Cell(NamedTuple):
    codes: np.ndarray  # int32 (panels, steps, PANEL)
    terms: np.ndarray  # float32 (panels, 4, PANEL); NaN in an empty slot, which so passes no test
    rows: np.ndarray  # the row in each slot
    centre: np.ndarray
    unit: float
    radius: float


class Visitors(NamedTuple):
    """The queries of one block that visit one cell."""

    codes: np.ndarray  # int32 (groups, steps, GROUP)
    terms: np.ndarray  # float32 (queries, 3)
    queries: np.ndarray  # positions in the block
    scales: np.ndarray  # float64 (queries, 2): the last arguments of `limit_of`
    values: np.ndarray  # these three hold one row
    words: np.ndarray
    origin: np.ndarray

    @classmethod
    def of(cls, n_queries: int, d: int) -> "Visitors":
        groups, steps = -(-n_queries // GROUP), -(-d // 4)
        return cls(
            scratch("codes", (groups, steps, GROUP), np.int32),
            np.empty((groups * GROUP, 3), np.float32),
            np.empty(n_queries, np.int64),
            np.empty((n_queries, 2)),
            np.empty(d, np.float32),
            np.zeros(steps, np.int32),
            np.zeros(d),
        )


@inner()
def _normalise(row: Any, out: Any, d: int) -> bool:
    """Scale to unit length; false for a row that has no direction."""
    norm = sum_products(row, row, d)
    factor = 1 / math.sqrt(norm) if norm >= ZERO_NORM else 0.0
    for j in range(d):
        out[j] = row[j] * factor
    return norm >= ZERO_NORM


@kernel()
def normalise(rows: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(rows)):
        _normalise(doubles(rows[i]), doubles(out[i]), rows.shape[1])


@kernel()
def encode_rows(table: Table, kind: int, cell: Cell, row: np.ndarray, values: np.ndarray, words: np.ndarray) -> float:
    """Fill the cell's codes and terms, and return its radius. The last three are scratch for one row."""
    d, radius = table.columns, 0.0
    x, floats, codes = doubles(row), pointer(values.ctypes.data, np.float32), pointer(words.ctypes.data, np.uint8)
    for slot in range(len(cell.rows)):
        widen(table.dtype, address_of(table, cell.rows[slot]), x, d)
        directed = kind != COSINE or _normalise(x, x, d)
        largest = residual(x, doubles(cell.centre), cell.unit, floats, d)
        if largest == np.inf or not directed:
            step, share, norm, spread, total = 0.0, -np.inf, np.inf, 0.0, 0.0
        elif kind == MANHATTAN:
            step, total = 1.0, 0.0
            share, spread, norm = encode_for_minima(floats, codes, d)
        else:
            step, share, norm, spread, total = encode_for_products(floats, largest, LEVELS, 0, codes, d)
            share = 0.0 if kind == INNER_PRODUCT else share
        radius = max(radius, norm)
        panel, lane = cell.codes[slot // PANEL], slot % PANEL
        terms = cell.terms[slot // PANEL]
        terms[SCALE, lane], terms[NORM, lane], terms[SPREAD, lane] = step, share, spread
        terms[BIAS, lane] = np.int32(-total).view(np.float32)
        for word in range(len(words)):
            panel[word, lane] = words[word]
    return radius * cell.unit


@kernel()
def centre_keys(kind: int, points: np.ndarray, centres: np.ndarray, out: np.ndarray) -> None:
    d = points.shape[1]
    for cell in range(len(centres)):
        for i in range(len(points)):
            q, centre = doubles(points[i]), doubles(centres[cell])
            if kind == INNER_PRODUCT:
                out[cell, i] = -sum_products(q, centre, d)
            else:
                out[cell, i] = sum_gaps(q, centre, d) if kind == MANHATTAN else sum_squared_gaps(q, centre, d)


@kernel()
def admit(
    kind: int,
    cell: Cell,
    points: np.ndarray,
    norms: np.ndarray,
    keys: np.ndarray,
    bounds: np.ndarray,
    wanted: np.ndarray,
    visitors: Visitors,
) -> int:
    """Code the ``wanted`` queries that may find something in the cell, and return how many they are.

    ``points`` are the queries as the screen sees them, ``keys`` their `centre_keys`, ``bounds`` a sink's keys.
    """
    d, count = points.shape[1], 0
    centre = doubles(cell.centre)
    centre_norm = math.sqrt(sum_products(centre, centre, d)) + _NORM_UNDERFLOW
    floats, codes = pointer(visitors.values.ctypes.data, np.float32), pointer(visitors.words.ctypes.data, np.uint8)
    for query in range(len(points)):
        if not wanted[query]:
            continue
        norm = math.sqrt(norms[query]) + _NORM_UNDERFLOW
        base = centre_floor(kind, keys[query], norm * centre_norm, d)
        directed = kind != COSINE or norms[query] >= ZERO_NORM
        if directed and cell_floor(kind, base, cell.radius, norm) > reach(kind, bounds[query, 0], d):
            continue
        unit = max(norm, SMALLEST_UNIT) if kind == INNER_PRODUCT else cell.unit
        origin = doubles(visitors.origin) if kind == INNER_PRODUCT else centre
        largest = residual(doubles(points[query]), origin, unit, floats, d)
        step, spread, per_unit = 1.0, 0.0, (2 if kind == INNER_PRODUCT else 1) / (unit * cell.unit)
        if largest == np.inf or not directed:
            base = -np.inf
        elif kind == MANHATTAN:
            share, excess, _ = encode_for_minima(floats, codes, d)
            sign = excess_sign(excess, d)
            base, spread, per_unit = (share - sign * excess) * unit, -sign / 2, 1 / unit
        else:
            step, _, _, spread, _ = encode_for_products(floats, largest, QUERY_LEVELS, QUERY_LEVELS + 1, codes, d)
        visitors.queries[count], visitors.scales[count, 0], visitors.scales[count, 1] = query, base, per_unit
        visitors.terms[count, QUERY_SCALE], visitors.terms[count, QUERY_SPREAD] = -2 * step, -2 * spread
        visitors.terms[count, LIMIT] = limit_of(kind, bounds[query, 0], base, per_unit, d)
        for word in range(len(visitors.words)):
            visitors.codes[count // GROUP, word, count % GROUP] = visitors.words[word]
        count += 1
    for spare in range(count, -(-count // GROUP) * GROUP):
        visitors.terms[spare, QUERY_SCALE], visitors.terms[spare, QUERY_SPREAD], visitors.terms[spare, LIMIT] = (
            0,
            0,
            np.nan,
        )
    return count
