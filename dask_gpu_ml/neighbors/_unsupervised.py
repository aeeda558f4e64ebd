"""Neighbours without targets."""

import functools
import numbers
from collections.abc import Callable
from typing import Any, ClassVar

from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_is_fitted

from ..data import Dataset, Output
from . import _answers
from ._base import NeighborsBase
from ._search import RadiusSearch, Within


class NearestNeighbors(NeighborsBase):
    """Exact nearest neighbours, by count or by radius, with scikit-learn's parameters.

    ``metric`` is one of euclidean, sqeuclidean, cosine, inner_product (reported negated), manhattan, chebyshev,
    minkowski and haversine. ``algorithm="brute"`` rules trees out; its other values, ``leaf_size`` and ``n_jobs``
    are hints that change no result.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **NeighborsBase._parameter_constraints,
        "radius": [Interval(numbers.Real, 0, None, closed="both"), None],
    }

    def __init__(
        self,
        *,
        n_neighbors: int | None = 5,
        radius: float | None = 1.0,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: str = "minkowski",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.n_neighbors, self.radius, self.algorithm, self.leaf_size = n_neighbors, radius, algorithm, leaf_size
        self.metric, self.p, self.metric_params, self.n_jobs = metric, p, metric_params, n_jobs

    def _within(
        self, name: str, queries: Dataset | None, radius: Any, result: Callable[[Within], Any], outputs: Any
    ) -> Any:
        radius = self.radius if radius is None else radius
        lowest = -float("inf") if self.effective_metric_ == "inner_product" else 0
        if not isinstance(radius, numbers.Real) or not float(radius) >= lowest:
            raise ValueError(f"radius must be one number, {lowest} or more; got {radius!r}.")
        search = RadiusSearch(float(radius), self._index.recipe.metric, result, queries is None)
        return self._run(name, queries, search, outputs)

    def radius_neighbors(
        self, X: Any = None, radius: float | None = None, return_distance: bool = True, sort_results: bool = False
    ) -> Any:
        """The fitted rows within ``radius`` of each query, boundary included: one array per query, nearest first.

        Results are sorted whatever ``sort_results`` says. X and the form of the results are as in `kneighbors`.
        """
        check_is_fitted(self)
        queries, rows = self._queries(X), Output("indices", (), object)
        search = functools.partial(self._within, "radius-neighbors", queries, radius)
        if self._in_memory(queries):  # cut up here, because Dask is slow to send many small arrays
            counts, *flat = search(functools.partial(_answers.flat, return_distance), ())
            found = [_answers.ragged(values, counts) for values in flat]
            return tuple(found) if return_distance else found[0]
        if not return_distance:
            return search(_answers.ragged_rows, rows)
        return search(_answers.ragged_distances_and_rows, (Output("distances", (), object), rows))

    def radius_neighbors_graph(
        self, X: Any = None, radius: float | None = None, mode: str = "connectivity", sort_results: bool = False
    ) -> Any:
        """`radius_neighbors` as a CSR matrix (queries, fitted rows); for Dask input, in blocks."""
        check_is_fitted(self)
        return self._within("radius-neighbors-graph", self._queries(X), radius, *self._graph(mode))


class KNeighborsTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, NeighborsBase):
    """Turns X into the sparse graph of its nearest fitted rows. See `NearestNeighbors` for the parameters.

    As in scikit-learn, ``mode="distance"`` gives one neighbour more, because a fitted row finds itself.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **NeighborsBase._parameter_constraints,
        "mode": [StrOptions({"distance", "connectivity"})],
    }

    def __init__(
        self,
        *,
        mode: str = "distance",
        n_neighbors: int = 5,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: str = "minkowski",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.mode, self.n_neighbors, self.algorithm, self.leaf_size = mode, n_neighbors, algorithm, leaf_size
        self.metric, self.p, self.metric_params, self.n_jobs = metric, p, metric_params, n_jobs

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64"]
        return tags

    @property
    def _n_features_out(self) -> int:
        return self.n_samples_fit_

    def _graph_of(self, X: Any) -> Any:
        k = self._how_many(self._how_many(None, False) + (self.mode == "distance"), False)
        return self._nearest("kneighbors-graph", X, k, *self._graph(self.mode), own=None)

    def transform(self, X: Any) -> Any:
        """The graph (rows of X, fitted rows)."""
        if X is None:
            raise ValueError("transform needs X. For the fitted rows use fit_transform or kneighbors_graph.")
        return self._graph_of(X)

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        """``fit(X).transform(X)``, computing X once."""
        return self.fit(X)._graph_of(None)
