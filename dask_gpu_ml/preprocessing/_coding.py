"""How each column becomes features. Workers import this, so it must not import scikit-learn."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
from dask.sizeof import sizeof

from ..data import count_rows
from ..kernels.memory import scratch
from ._census import Census
from ._columns import as_levels, as_numbers, columns_of

_NONE = -1  # as a feature's position: the row gets no entry


class Number(NamedTuple):
    """``(value - shift) / scale``, with ``fill`` for a missing value."""

    fill: float
    shift: float
    scale: float
    indicator: bool  # whether a second feature marks the missing values

    @classmethod
    def of(cls, census: Census, scale: bool, indicator: bool) -> "Number":
        _, mean, deviation = census.numbers
        deviation *= (census.numbers.n / census.n_rows) ** 0.5  # of the column once it is filled
        return cls(mean, mean * scale, deviation * scale or 1.0, indicator and census.missing > 0)

    @property
    def suffixes(self) -> list[str]:
        return ["", "_missing"][: 1 + self.indicator]

    def entries(self, values: Any, name: Any, partition: int) -> list[tuple[Any, Any]]:
        """Pairs of feature position and value, each per row or for all rows. They last until the next call."""
        numbers = as_numbers(values, name, partition)
        if numbers is None:
            codes, texts = as_levels(values, name)
            if texts:
                raise ValueError(
                    f"Column {name!r} held numbers when the encoder was fitted, but has dtype {values.dtype} and "
                    f"the value {texts[0]!r} in partition {partition}. Convert it to numbers."
                )
            numbers = np.full(len(codes), np.nan)
        missing = np.isnan(numbers)
        scaled = np.subtract(numbers, self.shift, out=scratch("column", numbers.shape, np.float64))
        scaled[missing] = self.fill - self.shift
        scaled /= self.scale
        return [(0, scaled), (np.where(missing, 1, _NONE), 1.0)] if self.indicator else [(0, scaled)]


def _natural(level: str | None) -> tuple[int, float, str]:
    """Numbers by value, then text, then the missing value."""
    if level is None:
        return 2, 0, ""
    return (0, float(level), level) if level.removeprefix("-").replace(".", "", 1).isdecimal() else (1, 0, level)


class OneHot(NamedTuple):
    levels: list[str | None]  # those with a feature of their own; None is the missing value
    baseline: list[str | None]  # the dropped level, if any
    pooled: bool  # whether a last feature takes the rare and the unseen levels

    @classmethod
    def of(cls, census: Census, min_frequency: float, max_categories: int | None, drop: str | None) -> "OneHot":
        counts: dict[Any, int] = {**census.levels, **({None: census.missing} if census.missing else {})}
        least = min_frequency if min_frequency >= 1 else min_frequency * census.n_rows
        frequent = [level for level, count in counts.items() if count >= least]
        frequent.sort(key=lambda level: (-counts[level], _natural(level)))
        if max_categories is not None and len(counts) > max_categories:
            del frequent[max_categories - 1 :]
        levels = sorted(frequent, key=_natural)
        baseline = [] if drop is None else (levels if drop == "first" else frequent)[:1]
        # With no frequent level, the pool is itself the baseline.
        pooled = len(levels) < len(counts) and (drop is None or bool(baseline))
        return cls([level for level in levels if level not in baseline], baseline, pooled)

    @property
    def suffixes(self) -> list[str]:
        return [f"_{'missing' if level is None else level}" for level in self.levels] + ["_infrequent"] * self.pooled

    def entries(self, values: Any, name: Any, partition: int) -> list[tuple[Any, Any]]:
        codes, texts = as_levels(values, name)
        known = {level: i for i, level in enumerate(self.levels)} | dict.fromkeys(self.baseline, _NONE)
        other = len(self.levels) if self.pooled else _NONE
        return [(np.array([known.get(level, other) for level in [*texts, None]], np.int32)[codes], 1.0)]


@dataclass(frozen=True, eq=False)
class Coding:
    names: Sequence[Any]
    columns: Sequence[Number | OneHot]
    sparse: bool
    positions: Sequence[int]  # of the columns in the table that is being encoded

    def __sizeof__(self) -> int:
        return sizeof([self.names, self.columns])

    def __call__(self, numbered: tuple[Any, int]) -> Any:
        part, partition = numbered
        n, table = count_rows(part), list(columns_of(part))
        slots = sum(1 + (isinstance(column, Number) and column.indicator) for column in self.columns)
        # Dense rows need no positions, and a table of numbers alone would double in size with them.
        widths = [len(column.suffixes) for column in self.columns]
        values = np.zeros((slots if self.sparse else sum(widths), n))
        features = np.empty((slots * self.sparse, n), np.int32)
        slot = first = 0
        for name, column, position, width in zip(self.names, self.columns, self.positions, widths, strict=True):
            for feature, value in column.entries(table[position], name, partition):
                if self.sparse:
                    values[slot], features[slot] = value, np.where(feature == _NONE, _NONE, feature + first)
                elif np.ndim(feature):
                    (rows,) = np.nonzero(feature != _NONE)
                    values[feature[rows] + first, rows] = value
                else:
                    values[feature + first] = value
                slot += 1
            first += width
        if not self.sparse:
            return values.T
        stored = features != _NONE
        ends = np.append(0, stored.sum(axis=0).cumsum())
        stored = np.ascontiguousarray(stored.T)
        return scipy.sparse.csr_matrix((values.T[stored], features.T[stored], ends), shape=(n, first))


def as_frame(values: np.ndarray, names: np.ndarray, like: Any) -> pd.DataFrame:
    return pd.DataFrame(values, like.index if isinstance(like, pd.DataFrame) else None, names, copy=False)
