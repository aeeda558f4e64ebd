"""What the neighbours estimators share: parameters, fitting, and the k-nearest queries."""

import functools
import numbers
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils import Tags
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_is_fitted

from ..base import Estimator, fitting
from ..data import Dataset, Output, as_leaf, as_leaves
from ..kernels.search import METRIC_NAMES, Metric
from ..locality import Against, recovering
from . import _answers
from ._batching import batched, block_size, in_blocks, likely_count
from ._index import Index
from ._search import Nearest, NearestSearch, RadiusSearch, require_room
from ._segments import Recipe

_FEW_NEIGHBOURS = 2048
_NAMED_ORDERS = {1: "manhattan", 2: "euclidean", np.inf: "chebyshev"}


class NeighborsBase(Estimator):
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "n_neighbors": [Interval(numbers.Integral, 1, None, closed="left"), None],
        "algorithm": [StrOptions({"auto", "ball_tree", "kd_tree", "brute"})],
        "leaf_size": [Interval(numbers.Integral, 1, None, closed="left")],
        "p": [Interval(numbers.Real, 0, None, closed="right"), None],
        "metric": [StrOptions(set(METRIC_NAMES))],
        "metric_params": [dict, None],
        "n_jobs": [numbers.Integral, None],
    }
    _classify = False

    n_neighbors: int | None
    algorithm: str
    p: float | None
    metric: str
    metric_params: dict[str, Any] | None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_index")

    @fitting
    def fit(self, X: Any, y: Any = None) -> Self:
        """Index the rows of X where they lie. X may be in memory, a Dask collection or Shards, dense or sparse."""
        return self._add(Index(self._recipe()), X, y)

    @fitting
    def partial_fit(self, X: Any, y: Any = None, classes: Any = None) -> Self:
        """Add rows after those already fitted, which are not rebuilt. New classes may appear at any time."""
        self._add(getattr(self, "_index", None) or Index(self._recipe()), X, y)
        return self._declare_classes(classes)

    def _declare_classes(self, classes: Any) -> Self:
        if classes is not None:
            raise ValueError(f"classes is for classifiers, and {type(self).__name__} is none.")
        return self

    def _recipe(self) -> Recipe:
        options = dict(self.metric_params or {})
        p = options.pop("p", self.p) if self.metric in ("minkowski", "p") else 2
        if unknown := [name for name, value in options.items() if name != "w" or value is not None]:
            raise ValueError(
                f"metric_params may hold only 'p', for minkowski; got {unknown}. To weight columns, scale them."
            )
        if not isinstance(p, numbers.Real) or not float(p) > 0:
            raise ValueError(f"The minkowski metric needs p above zero; got {p!r}.")
        general = self.metric in ("minkowski", "p")
        self.effective_metric_ = _NAMED_ORDERS.get(float(p), "minkowski") if general else self.metric
        self.effective_metric_params_ = {"p": p, "w": None} if self.effective_metric_ == "minkowski" else {}
        return Recipe(Metric.named(self.metric, float(p)), self.algorithm != "brute", self._classify)

    def _add(self, index: Index, X: Any, y: Any) -> Self:
        y = y if self.__sklearn_tags__().target_tags.required else None
        X, y = (as_leaves(value) if type(value) is dict else as_leaf(value) for value in (X, y))
        data = self._training_data(X, y, reset=not index.n_rows, labels=self._classify)
        if self.effective_metric_ == "haversine" and (data.n_features != 2 or data.sparse):
            raise ValueError(
                "The haversine metric needs two dense columns, latitude and longitude in radians; "
                f"got {data.n_features}{' sparse' if data.sparse else ''}."
            )
        self._describe_targets(data, first=not index.n_rows)
        self._index = index.plus(data, X, y)
        self.n_samples_fit_ = self._index.n_rows
        return self

    def _describe_targets(self, data: Dataset, first: bool) -> None:
        pass

    def _queries(self, X: Any) -> Dataset | None:
        """None stands for the fitted rows."""
        data = None if X is None else self._new_data(X)
        if data and data.form.kind == "memory":
            data.shards = in_blocks(data.shards)
        return data

    def _in_memory(self, queries: Dataset | None) -> bool:
        return (queries or self._index).form.kind == "memory"

    @recovering
    def _run(
        self,
        name: str,
        queries: Dataset | None,
        search: NearestSearch | RadiusSearch,
        outputs: Output | tuple[Output, ...],
        k: int = 0,
    ) -> Any:
        m = likely_count(queries.shards) if queries else self.n_samples_fit_
        if in_memory := self._in_memory(queries):
            require_room(m * k, "Ask for fewer neighbours")
        copying = self._index.copying(m, self.n_features_in_)
        small_scan = search.small_scan if queries and in_memory and m * k <= _FEW_NEIGHBOURS else None
        step = Against(name, self._index.segments(), search.scan, search.combine, search.finish, copying, small_scan)
        block = block_size(self.n_samples_fit_, self.n_features_in_, k)
        if queries is None:
            return self._index.apply_to_own_rows(step, block, outputs)
        # Dask may cut a frame anew when it optimises the result.
        lengths = None if queries.form.kind in ("frame", "memory") else queries.shards.known_lengths
        return queries.apply(batched(step, lengths, block, search.metric), outputs)

    def _how_many(self, n_neighbors: Any, omit_own: bool) -> int:
        check_is_fitted(self)
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        if not isinstance(k, numbers.Integral):
            raise TypeError(f"n_neighbors does not take {type(k)} value, enter integer value")
        if int(k) <= 0:
            raise ValueError(f"Expected n_neighbors > 0. Got {k}")
        if int(k) + omit_own > self.n_samples_fit_:
            raise ValueError(
                f"Expected n_neighbors {'<' if omit_own else '<='} n_samples_fit, but n_neighbors = {k}, "
                f"n_samples_fit = {self.n_samples_fit_}. Ask for fewer neighbours, or fit more rows."
            )
        return int(k)

    def _nearest(
        self,
        name: str,
        X: Any,
        k: int,
        result: Callable[[Nearest], Any],
        outputs: Output | tuple[Output, ...],
        *,
        own: str | None = "omit",
        targets: bool = False,
    ) -> Any:
        index = self._index
        search = NearestSearch(k, index.recipe.metric, result, own if X is None else None, targets, index.classes)
        return self._run(name, self._queries(X), search, outputs, k)

    def _own(self, X: Any, include_self: bool) -> str | None:
        if include_self and X is not None:
            raise ValueError("include_self is for X=None, where the queries are the fitted rows.")
        if include_self and getattr(self, "effective_metric_", None) == "inner_product":
            raise ValueError("include_self needs a distance: under inner_product a row is not its own nearest.")
        return None if X is not None else "first" if include_self else "omit"

    def kneighbors(
        self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True, *, include_self: bool = False
    ) -> Any:
        """Each query's nearest fitted rows: float64 distances and int64 positions, both (queries, n_neighbors).

        Ties go to the lower position. Results take the form of X, and are lazy if X is a Dask collection or
        Shards. With ``X=None`` the fitted rows are the queries, and each is left out of its own list, or with
        ``include_self`` comes first in it.
        """
        own = self._own(X, include_self)
        k = self._how_many(n_neighbors, own == "omit")
        rows = Output("indices", (k,), np.int64)
        if not return_distance:
            return self._nearest("kneighbors", X, k, _answers.rows_only, rows, own=own)
        outputs = Output("distances", (k,), np.float64), rows
        return self._nearest("kneighbors", X, k, _answers.distances_and_rows, outputs, own=own)

    def kneighbors_graph(
        self, X: Any = None, n_neighbors: int | None = None, mode: str = "connectivity", *, include_self: bool = False
    ) -> Any:
        """`kneighbors` as a CSR matrix (queries, fitted rows) of ones or distances; for Dask input, in blocks."""
        own = self._own(X, include_self)
        k = self._how_many(n_neighbors, own == "omit")
        return self._nearest("kneighbors-graph", X, k, *self._graph(mode), own=own)

    def _graph(self, mode: str) -> tuple[Callable[[Any], Any], Output]:
        if mode not in ("connectivity", "distance"):
            raise ValueError(f'Unsupported mode, must be one of "connectivity", or "distance" but got "{mode}" instead')
        n = self.n_samples_fit_
        return functools.partial(_answers.graph, mode, n), Output("graph", (n,), np.float64, sparse=True)
