"""Search on a GPU. Importing it needs CuPy."""

from ._results import merge_nearest, renumber, sort_within
from ._searcher import CudaSearcher

__all__ = ["CudaSearcher", "merge_nearest", "renumber", "sort_within"]
