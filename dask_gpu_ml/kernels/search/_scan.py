"""Scans one cell's panels for its visitors, and measures the rows that pass.

Measuring a row costs as much as screening a hundred, and most rows that pass are beaten later. So they wait on
a shortlist, each with a *guess* a little above its likely value, and the k-th smallest guess serves as the limit.
Only those still under it at the end are measured. The guess is then checked against the k-th true key: where it
was too low, the scan runs again for the rows that it shut out. So a wrong guess costs time, never a neighbour.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ..compile import inner, kernel
from ..memory import scratch
from ._bound import limit_of
from ._encode import Cell, Visitors
from ._intrinsics import lowest_bit, pointer, prefetch
from ._keys import Queries, screened_key
from ._metric import MANHATTAN
from ._results import Sink, offer
from ._table import Table, address_of, doubles
from ._tile import GROUP, LIMIT, PANEL, QUERY_SPREAD, SPREAD, tile_of_minima, tile_of_products

_LENGTH, _DUE, _GUESSING = range(3)  # the columns of `Shortlists.states`
_GUESS, _DONE = range(2)  # and of `Shortlists.limits`
_BATCH = 16  # rows that are measured together when there is no guess, so that fetching them overlaps
_NEIGHBOURS_IN_A_ROW = 10  # rows near a query often follow each other
_PREFETCH_BYTES = 8192
_NO_GUESS = np.float32(3e38)


class Shortlists(NamedTuple):
    entries: np.ndarray  # int64 (queries, 2 * room): the slots, then float32 scores, then float32 guesses
    states: np.ndarray  # each list's length, the length at which it is due to be shortened, and whether by guessing
    limits: np.ndarray  # float32: the guessed limit, and the score up to which a first scan has dealt with rows
    scores: np.ndarray  # the tile's two outputs
    masks: np.ndarray
    k: int  # 0 for no guessing
    lift: float  # a guess is the score plus this many of its allowances for error

    @classmethod
    def of(cls, n_queries: int, n_rows: int, d: int, k: int) -> "Shortlists":
        room = min(5 * k + 3 * PANEL, n_rows + 2 * PANEL)
        lists = scratch("shortlists", (n_queries, 2 * room), np.int64), np.empty((n_queries, 3), np.int64)
        tile = np.empty((GROUP, PANEL), np.float32), np.empty(GROUP, np.uint64)
        return cls(*lists, np.empty((n_queries, 2), np.float32), *tile, k, lift_for(d))


def lift_for(d: int) -> float:
    """The allowance is for errors that all point one way. Independent ones reach about 0.7 / sqrt(d) of it."""
    return 1 + max(3 / math.sqrt(d), 0.1)


@inner()
def _entries(lists: Shortlists, visitor: int) -> tuple[Any, Any, Any]:
    start, room = lists.entries[visitor].ctypes.data, lists.entries.shape[1] // 2
    return pointer(start, np.int64), pointer(start + 8 * room, np.float32), pointer(start + 12 * room, np.float32)


@inner()
def _count_up_to(values: Any, n: int, limit: np.float32) -> np.int32:
    count = np.int32(0)
    for i in range(n):
        count = np.int32(count + (values[i] <= limit))
    return count


@inner()
def _kth_guess(guesses: Any, n: int, k: int, limit: np.float32) -> np.float32:
    """About the k-th smallest, from above; infinity if that is no better than ``limit``. Counting vectorises."""
    if _count_up_to(guesses, n, min(limit, _NO_GUESS / np.float32(2))) < k:
        return np.float32(np.inf)
    low, high = _NO_GUESS, -_NO_GUESS
    for i in range(n):
        low, high = min(low, guesses[i]), max(high, guesses[i] if guesses[i] < _NO_GUESS else high)
    high = min(high, limit)
    for _ in range(20):
        middle = low + (high - low) * np.float32(0.5)
        count = _count_up_to(guesses, n, middle)
        low, high = (low, middle) if count >= k else (middle, high)
        if k <= count <= k + k // 32:
            break
    return high


@inner()
def _rank_so_far(k: int, seen: float) -> int:
    """How many of the k nearest are at most likely to be in the share of rows seen. Saves most hits for large k."""
    return min(k, int(k * seen + 3.5 * math.sqrt(k * seen * (1 - seen))) + _NEIGHBOURS_IN_A_ROW)


@inner()
def _shorten(lists: Shortlists, visitors: Visitors, visitor: int, rank: int) -> None:
    """Lower the limit to the guess of this rank, and drop the rows above it."""
    slots, scores, guesses = _entries(lists, visitor)
    n, limit, kept = lists.states[visitor, _LENGTH], visitors.terms[visitor, LIMIT], 0
    guess = _kth_guess(guesses, n, rank, limit)
    if guess < limit:
        visitors.terms[visitor, LIMIT] = lists.limits[visitor, _GUESS] = limit = guess
    for i in range(n):
        slots[kept], scores[kept], guesses[kept] = slots[i], scores[i], guesses[i]
        kept += scores[i] <= limit
    lists.states[visitor, _LENGTH], lists.states[visitor, _DUE] = kept, 2 * kept + _BATCH


@inner()
def _true_limit(kind: int, d: int, visitors: Visitors, visitor: int, sink: Sink) -> np.float32:
    key = sink.keys[visitors.queries[visitor], 0]
    return limit_of(kind, key, visitors.scales[visitor, 0], visitors.scales[visitor, 1], d)


@inner()
def _measure(
    table: Table,
    kind: int,
    cell: Cell,
    queries: Queries,
    visitors: Visitors,
    visitor: int,
    lists: Shortlists,
    sink: Sink,
) -> None:
    """Empty a shortlist into the sink. The guess must not fall after this, or a second scan would repeat rows."""
    (rows, scores, _), n = _entries(lists, visitor), lists.states[visitor, _LENGTH]
    query, d, scratch = visitors.queries[visitor], table.columns, queries.scratch.ctypes.data
    q, norm, done = doubles(queries.rows[query]), queries.norms[query], lists.limits[visitor, _DONE]
    for i in range(n):
        rows[i] = cell.rows[rows[i]]
    span = min(table.row_bytes, _PREFETCH_BYTES)
    lead = _PREFETCH_BYTES // max(span, 256)
    for i in range(min(lead, n)):
        address = address_of(table, rows[i])
        for offset in range(0, span + 63, 64):
            prefetch(address + offset)
    for i in range(n):
        ahead = address_of(table, rows[min(i + lead, n - 1)])
        prefetch(ahead + table.row_bytes - 1)  # the key leaves out the last few columns
        if scores[i] > visitors.terms[visitor, LIMIT] or scores[i] <= done:
            continue
        key = screened_key(kind, table.dtype, address_of(table, rows[i]), q, d, norm, scratch, ahead)
        if key <= sink.keys[query, 0]:
            offer(sink, query, key, rows[i], table.next_copy)
            limit = _true_limit(kind, d, visitors, visitor, sink)
            visitors.terms[visitor, LIMIT] = min(limit, visitors.terms[visitor, LIMIT])
    lists.states[visitor, _LENGTH], lists.states[visitor, _DUE], lists.states[visitor, _GUESSING] = 0, _BATCH, False


@inner()
def _enlist(
    cell: Cell, panel: int, visitors: Visitors, visitor: int, member: int, lists: Shortlists, rank: int
) -> bool:
    """Add the rows that passed the last tile. True if the list is to be measured now."""
    (slots, scores, guesses), n = _entries(lists, visitor), lists.states[visitor, _LENGTH]
    lift, mask = np.float32(lists.lift) * visitors.terms[visitor, QUERY_SPREAD], lists.masks[member]
    while mask:
        lane = lowest_bit(mask)
        mask &= mask - np.uint64(1)
        score = lists.scores[member, lane]
        slots[n], scores[n] = panel * PANEL + lane, score
        guesses[n] = score - lift * cell.terms[panel, SPREAD, lane] if score > -np.inf else _NO_GUESS
        n += 1
    lists.states[visitor, _LENGTH] = n
    if n < lists.states[visitor, _DUE]:
        return False
    if not lists.states[visitor, _GUESSING]:
        return True
    _shorten(lists, visitors, visitor, rank)
    full = lists.entries.shape[1] // 2 - PANEL
    lists.states[visitor, _DUE] = min(lists.states[visitor, _DUE], full)
    return lists.states[visitor, _LENGTH] > full - full // 4


@inner(forceinline=True)
def _next_passing(
    kind: int, cell: Cell, visitors: Visitors, group: int, panel: int, stop: int, lists: Shortlists
) -> int:
    """The first panel before ``stop`` in which a row passes."""
    codes, terms = visitors.codes[group].ctypes.data, visitors.terms[group * GROUP].ctypes.data
    outputs = cell.codes.shape[1], lists.scores.ctypes.data, lists.masks.ctypes.data
    while panel < stop:
        operands = codes, terms, cell.codes[panel].ctypes.data, cell.terms[panel].ctypes.data, *outputs
        if tile_of_minima(*operands) if kind == MANHATTAN else tile_of_products(*operands):
            break
        panel += 1
    return panel


@kernel(_nrt=False)
def scan_cell(
    table: Table,
    kind: int,
    cell: Cell,
    queries: Queries,
    visitors: Visitors,
    count: int,
    lists: Shortlists,
    sink: Sink,
    blocks: np.ndarray,
    block_panels: int,
) -> None:
    """Screen the ``blocks`` of panels for the first ``count`` visitors, and offer the sink whatever passes."""
    guessing = lists.k > 0 and kind != MANHATTAN
    for visitor in range(count):
        state = lists.states[visitor]
        state[_LENGTH], state[_DUE], state[_GUESSING] = 0, min(2 * lists.k * guessing + _BATCH, PANEL), guessing
        lists.limits[visitor, _GUESS], lists.limits[visitor, _DONE] = np.inf, np.nan
    again = True
    while again:
        for seen, block in enumerate(blocks):
            rank = _rank_so_far(lists.k, (seen + 1) / len(blocks))
            first, stop = block * block_panels, min((block + 1) * block_panels, len(cell.codes))
            for group in range(-(-count // GROUP)):
                idle = True
                for visitor in range(group * GROUP, (group + 1) * GROUP):
                    idle &= math.isnan(visitors.terms[visitor, LIMIT])
                panel = stop if idle else first
                while True:
                    panel = _next_passing(kind, cell, visitors, group, panel, stop, lists)
                    if panel == stop:
                        break
                    members = np.uint64(0)
                    for member in range(GROUP):
                        members |= np.uint64(lists.masks[member] != 0) << np.uint64(member)
                    while members:
                        member = lowest_bit(members)
                        members &= members - np.uint64(1)
                        if _enlist(cell, panel, visitors, group * GROUP + member, member, lists, rank):
                            _measure(table, kind, cell, queries, visitors, group * GROUP + member, lists, sink)
                    panel += 1
        again = False
        for visitor in range(count):
            if lists.states[visitor, _GUESSING] and lists.states[visitor, _LENGTH]:
                _shorten(lists, visitors, visitor, lists.k)
            _measure(table, kind, cell, queries, visitors, visitor, lists, sink)
            limit, guess = _true_limit(kind, table.columns, visitors, visitor, sink), lists.limits[visitor, _GUESS]
            visitors.terms[visitor, LIMIT] = limit if guess < limit else np.nan
            lists.limits[visitor, _GUESS], lists.limits[visitor, _DONE] = np.inf, guess
            again |= guess < limit
