"""Exact search in one process's rows. Screens and trees propose candidates; float64 keys decide."""

from ._choice import TREE_COLUMNS, build_searcher, merge_nearest, renumber, sort_within
from ._metric import METRIC_NAMES, Metric
from ._results import NO_ROW
from ._searcher import Searcher
from ._tile import instruction_set

__all__ = [
    "METRIC_NAMES",
    "NO_ROW",
    "TREE_COLUMNS",
    "Metric",
    "Searcher",
    "build_searcher",
    "instruction_set",
    "merge_nearest",
    "renumber",
    "sort_within",
]
