"""Search on a GPU. Importing it needs CuPy."""

from ._results import renumber, sort_within
from ._searcher import CudaSearcher

__all__ = ["CudaSearcher", "renumber", "sort_within"]
