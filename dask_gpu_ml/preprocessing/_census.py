"""What one pass learns about each column of a table."""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..kernels.memory import scratch
from ._columns import as_levels, as_numbers, columns_of


class Spread(NamedTuple):
    """Of the numbers that are present. A constant column has exactly its value as mean."""

    n: int = 0
    mean: float = 0.0
    deviation: float = 0.0

    @classmethod
    def of(cls, numbers: np.ndarray) -> "Spread":
        if not len(numbers):
            return cls()
        away = np.subtract(numbers, numbers[0], out=scratch("column", numbers.shape, np.float64))
        reach = float(max(away.max(), -away.min())) or 1.0  # squares of the values themselves could overflow
        away /= reach
        mean = away.mean()
        away -= mean
        deviation = math.sqrt(np.square(away, out=away).mean())
        return cls(len(numbers), float(numbers[0] + mean * reach), deviation * reach)

    def merged(self, other: "Spread") -> "Spread":
        if not self.n or not other.n:
            return self if self.n else other
        n, gap = self.n + other.n, other.mean - self.mean
        a, b = math.sqrt(self.n / n), math.sqrt(other.n / n)
        deviation = math.hypot(a * self.deviation, b * other.deviation, a * b * gap)
        return Spread(n, self.mean + gap * (other.n / n), deviation)


class Census(NamedTuple):
    missing: int
    numbers: Spread
    levels: Counter[str]

    @classmethod
    def of(cls, values: Any, name: Any, categorical: bool, partition: int) -> "Census":
        numbers = None if categorical else as_numbers(values, name, partition)
        if numbers is not None:
            present = numbers[~np.isnan(numbers)] if np.isnan(numbers.min(initial=0)) else numbers
            return cls(len(numbers) - len(present), Spread.of(present), Counter())
        codes, texts = as_levels(values, name)
        missing, *counts = np.bincount(codes + 1, minlength=1).tolist()
        levels = Counter[str]()
        for text, count in zip(texts, counts, strict=True):
            levels[text] += count
        return cls(missing, Spread(), levels)

    @property
    def n_rows(self) -> int:
        return self.missing + self.numbers.n + self.levels.total()


def _merged(many: Sequence[Census]) -> Census:
    levels = Counter[str]()
    for each in many:
        levels.update(each.levels)
    numbers = functools.reduce(Spread.merged, (each.numbers for each in many))
    return Census(sum(each.missing for each in many), numbers, levels)


def combine(tables: Sequence[list[Census]]) -> list[Census]:
    return [_merged(many) for many in zip(*tables, strict=True)]


def scan(names: Sequence[Any], categorical: Sequence[bool], run: Iterable[tuple[Any, int]]) -> list[Census]:
    """``run`` holds parts with their positions."""
    return combine(
        [
            [Census.of(*column, partition) for column in zip(columns_of(part), names, categorical, strict=True)]
            for part, partition in run
        ]
    )
