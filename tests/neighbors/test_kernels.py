"""Every searcher against brute force on the same keys, where results must agree bit for bit."""

import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_gpu_ml.device import Resources, using
from dask_gpu_ml.kernels.search import Metric, instruction_set, merge_nearest, sort_within
from dask_gpu_ml.kernels.search._brute import BruteSearcher
from dask_gpu_ml.kernels.search._choice import build_searcher
from dask_gpu_ml.kernels.search._screen import ScreenSearcher
from dask_gpu_ml.kernels.search._sparse import SparseSearcher
from dask_gpu_ml.kernels.search._tree import TreeSearcher
from tests.neighbors.reference import assert_neighbours

SCREENED = ["euclidean", "cosine", "inner_product", "manhattan"]


def outliers(rng, shape):
    X = rng.standard_normal(shape)
    X[rng.integers(shape[0], size=3)] *= [[1e30], [1e-30], [0]]
    return X


SHAPES = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "far from the origin": lambda rng, shape: 1e6 + rng.standard_normal(shape),
    "clusters": lambda rng, shape: (
        rng.standard_normal(shape) + 1e3 * rng.standard_normal((3, shape[1]))[rng.integers(3, size=shape[0])]
    ),
    "dominant column": lambda rng, shape: rng.standard_normal(shape) * np.r_[1e3, np.ones(shape[1] - 1)],
    "heavy tails": lambda rng, shape: rng.standard_cauchy(shape),
    "ties": lambda rng, shape: rng.integers(-1, 2, shape).astype(float),
    "copies": lambda rng, shape: rng.standard_normal((7, shape[1]))[rng.integers(7, size=shape[0])],
    "near copies": lambda rng, shape: (
        rng.standard_normal((2, shape[1]))[rng.integers(2, size=shape[0])] * (1 + 1e-15 * rng.integers(4, size=shape))
    ),
    "sorted": lambda rng, shape: np.sort(rng.standard_normal(shape), axis=0),
    "rows of all sizes": lambda rng, shape: rng.standard_normal(shape) * 10 ** rng.uniform(-20, 20, (shape[0], 1)),
    "outliers": outliers,
}


@st.composite
def problems(draw, widths=(1, 3, 8, 33, 130), sizes=(1, 63, 65, 700, 5000)):
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    n, d = draw(st.sampled_from(sizes)), draw(st.sampled_from(widths))
    rows = SHAPES[draw(st.sampled_from(sorted(SHAPES)))](rng, (n + 13, d))
    dtype, scale = draw(
        st.sampled_from([("f4", 1), ("f4", 1e-35), ("f8", 1), ("f8", 1e-170), ("f8", 1e-110), ("f8", 1e110)])
    )
    rows = (rows * scale).astype(dtype)
    X, Q = rows[:n], rows[rng.permutation(n + 13)[:13]] if draw(st.booleans()) else rows[n:]
    Q = Q.astype("f8") * draw(st.sampled_from([1, 1, -1e4]))
    return np.array_split(X, min(n, draw(st.integers(1, 4)))), Q, min(n, draw(st.sampled_from([1, 2, 10, 100])))


def assert_as_brute_force(searcher, arrays, Q, k):
    brute, no_limit = BruteSearcher(arrays, searcher.metric), np.full(len(Q), np.inf)
    expected = brute.nearest(Q, k, no_limit)
    np.testing.assert_equal(searcher.nearest(Q, k, no_limit), expected)
    # A limit that sits exactly on a key is where a bound that is too tight shows.
    limits = expected[0][:, -1]
    np.testing.assert_equal(searcher.nearest(Q, k, limits), expected)
    np.testing.assert_equal(*(sort_within(*each.within(Q, limits), len(Q)) for each in (searcher, brute)))


@given(problems(), st.sampled_from(SCREENED[:3]), st.sampled_from([-3.0, 0.0, 0.8]))
def test_a_guessed_limit_that_is_too_low_loses_no_neighbour(problem, metric, lift):
    arrays, Q, k = problem
    with mock.patch("dask_gpu_ml.kernels.search._scan.lift_for", return_value=lift):
        assert_as_brute_force(ScreenSearcher(arrays, Metric.named(metric)), arrays, Q, k)


@settings(max_examples=400)
@given(problems(), st.sampled_from(SCREENED))
def test_the_screen_never_drops_a_neighbour(problem, metric):
    arrays, Q, k = problem
    assert_as_brute_force(ScreenSearcher(arrays, Metric.named(metric)), arrays, Q, k)


@settings(max_examples=150)
@given(problems(widths=(1, 2, 5, 11)), st.sampled_from([1, 1.5, 2, 3, 7.5, np.inf]))
def test_the_tree_keeps_the_tie_rule(problem, p):
    arrays, Q, k = problem
    assert_as_brute_force(TreeSearcher(arrays, Metric.named("minkowski", p)), arrays, Q, k)


@pytest.mark.parametrize("kind", ["rare copies", "one value in most places", "doubling"])
@pytest.mark.parametrize("threads", [1, 3])
def test_trees_of_awkward_shapes(kind, threads):
    """Leaves too large for a node, and lopsided splits; with enough queries that they are taken out of order."""
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((45_000, 3))
    if kind == "rare copies":
        rows[::300] = rows[0]
    elif kind == "doubling":
        rows = 2.0 ** (100 * rows)
    else:
        rows *= rng.random(rows.shape) < 0.2
    X, Q = [rows[:40_000]], rows[40_000:]
    with using(Resources("cpu", threads)):
        searcher = TreeSearcher(X, Metric.named("euclidean"))
        keys, found = searcher.nearest(Q, 40, np.full(len(Q), np.inf))
        radii = keys[:, 0] / 2 - 1e-300
        radii[::50] = keys[::50, -1]
        starts, _, within = sort_within(*searcher.within(Q, radii), len(Q))
    expected = BruteSearcher(X, searcher.metric).nearest(Q[::50], 40, np.full(100, np.inf))
    np.testing.assert_equal((keys[::50], found[::50]), expected)
    np.testing.assert_equal(within[starts[:-1:50, None] + np.arange(40)], expected[1])
    assert starts[-1] == np.diff(starts)[::50].sum()


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda rows: rows[:, :5], TreeSearcher),
        (lambda rows: rows, ScreenSearcher),
        (lambda rows: rows.round(), ScreenSearcher),
        (lambda rows: 0 * rows, ScreenSearcher),
        (lambda rows: rows * 10.0 ** -np.arange(12), TreeSearcher),
        (lambda rows: (rows * 10.0 ** -np.arange(12)).astype("f2"), ScreenSearcher),
        (lambda rows: 1e140 * rows[:, :3] @ rows[:3], TreeSearcher),
    ],
)
def test_a_tree_is_chosen_where_rows_spread_in_few_directions(make, expected):
    rows = make(np.random.default_rng(0).standard_normal((20_000, 12)))
    with using(Resources("cpu")):
        assert type(build_searcher([rows], Metric.named("euclidean"))) is expected


def test_a_radius_search_that_overflows_its_room_loses_nothing():
    rows = np.random.default_rng(0).standard_normal((2000, 3))
    with mock.patch("dask_gpu_ml.kernels.search._searcher._ROOM", 10):
        found = TreeSearcher([rows], Metric.named("euclidean")).within(rows, np.full(2000, 0.25))
    pairs = np.argwhere(((rows[:, None] - rows) ** 2).sum(axis=2) <= 0.25)
    np.testing.assert_array_equal(np.sort(found[0] * 2000 + found[2]), pairs @ [2000, 1])


def test_long_and_short_runs_of_radius_results_keep_the_tie_rule():
    rng = np.random.default_rng(0)
    queries, keys, rows = rng.geometric(0.1, 5000), rng.integers(40, size=5000) / 8, rng.permutation(5000)
    order = np.lexsort((rows, keys, queries))
    expected = np.searchsorted(queries[order], np.arange(201)), keys[order], rows[order]
    np.testing.assert_equal(sort_within(queries, keys, rows, 200), expected)


@given(problems(widths=(2,)))
def test_the_tree_under_haversine(problem):
    arrays, Q, k = problem
    *arrays, Q = (np.arctan(A) * np.array([1, 4], A.dtype) for A in (*arrays, Q))
    assert_as_brute_force(TreeSearcher(arrays, Metric.named("haversine")), arrays, Q, k)


@settings(max_examples=150)
@given(
    problems(sizes=(1, 65, 700)), st.sampled_from([*SCREENED, "chebyshev", "minkowski"]), st.sampled_from([0.05, 0.5])
)
def test_sparse_rows_give_the_dense_keys(problem, metric, density):
    arrays, Q, k = problem
    rng = np.random.default_rng(0)
    *arrays, Q = (A * (rng.random(A.shape) < density) for A in (*arrays, Q))
    assert_as_brute_force(
        SparseSearcher(list(map(scipy.sparse.csr_array, arrays)), Metric.named(metric, 3)), arrays, Q, k
    )


@pytest.mark.parametrize("n_queries", [3, 700])
@pytest.mark.parametrize(("a", "b", "k"), [(8, 8, 8), (1, 8, 8), (8, 3, 20), (5, 5, 1)])
def test_merging_few_results_and_many_keeps_the_tie_rule(n_queries, a, b, k):
    rng = np.random.default_rng(0)
    pairs = np.empty((n_queries, a + b), [("key", "f8"), ("row", "i8")])
    pairs["key"], pairs["row"] = rng.integers(3, size=pairs.shape), rng.random(pairs.shape).argsort()
    pairs[:, :a].sort()
    pairs[:, a:].sort()
    keys, rows, picks = merge_nearest(*(half[field] for half in np.hsplit(pairs, [a]) for field in ("key", "row")), k)
    best = np.sort(pairs)[:, :k]
    np.testing.assert_equal((keys, rows, np.take_along_axis(pairs, picks, 1)), (best["key"], best["row"], best))


@pytest.mark.parametrize("shape", ["normal", "sorted", "copies"])
@pytest.mark.parametrize(("n_queries", "threads"), [(1, 3), (40, 1), (1100, 2)])
def test_large_k_on_any_number_of_threads(shape, n_queries, threads):
    rows = SHAPES[shape](np.random.default_rng(0), (n_queries + (1_200_000 if n_queries == 1 else 40_000), 12))
    X, Q = [rows[n_queries:].astype("f4")], rows[:n_queries]
    with using(Resources("cpu", threads)):
        assert_as_brute_force(ScreenSearcher(X, Metric.named("euclidean")), X, Q, 60)


@pytest.mark.parametrize("d", [65_536, 65_537])
@pytest.mark.parametrize("metric", SCREENED)
def test_the_widest_rows_do_not_overflow(d, metric):
    X = np.repeat([[1.0], [-1], [0.99], [-0.99], [0]], d, axis=1).astype("f4")
    assert_as_brute_force(build_searcher([X], Metric.named(metric)), [X], X, 2)


@pytest.mark.parametrize("dtype", ["f2", "i1", "u1", "?"])
def test_narrow_types_are_searched_as_they_are(dtype):
    rng = np.random.default_rng(0)
    X = rng.integers(0, 1 << 16, (900, 20), "u2").view("f2") if dtype == "f2" else rng.integers(-128, 256, (900, 20))
    X = np.nan_to_num(X) if dtype == "f2" else (X > 60 if dtype == "?" else X.astype(dtype))
    metric = Metric.named("euclidean")
    with using(Resources("cpu")):
        searcher = build_searcher([X], metric)
    keys, rows = searcher.nearest(X[:20], 5, np.full(20, np.inf))
    assert np.shares_memory(searcher.arrays[0], X)
    assert_neighbours((metric.distances(keys), rows), X[:20], X)


@pytest.mark.parametrize("shape", ["normal", "far from the origin", "clusters", "dominant column", "heavy tails"])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_the_screen_passes_few_rows(shape, metric):
    """Rows whose bound is within the true 10th key: the test hides the true values, so that all of these are taken."""
    rows = SHAPES[shape](np.random.default_rng(0), (40_050, 64))
    X, Q = rows[50:].copy(), rows[:50]
    searcher = ScreenSearcher([X], Metric.named(metric))
    limits = searcher.nearest(Q, 10, np.full(50, np.inf))[0][:, -1]
    passed = []
    for q, limit in zip(Q[:9], limits, strict=False):
        X[:] = q
        passed.append(len(searcher.within(q[None], np.array([limit]))[0]))
    share = 40 if (metric, shape) == ("manhattan", "dominant column") else 50  # its codes share one step
    assert 10 <= np.median(passed) < len(X) / share


def check_this_cpu(expected):
    assert instruction_set() == expected
    test_the_screen_never_drops_a_neighbour()
    test_the_tree_keeps_the_tie_rule()
    for metric in SCREENED:
        test_the_widest_rows_do_not_overflow(65_536, metric)


def test_every_instruction_set_that_this_cpu_can_run(tmp_path):
    from llvmlite.binding import get_host_cpu_features

    host = get_host_cpu_features()
    avx2 = "+avx,+avx2,+fma"
    variants = {"portable": "", "avx2": avx2, "avx-vnni": f"{avx2},+avxvnni"}
    generic = "x86-64" if platform.machine() == "x86_64" else "generic"

    def run(name):
        env = {"NUMBA_CPU_NAME": generic, "NUMBA_CPU_FEATURES": variants[name], "NUMBA_CACHE_DIR": str(tmp_path)}
        code = (
            f"import tests.conftest; from tests.neighbors.test_kernels import check_this_cpu; check_this_cpu({name!r})"
        )
        return subprocess.run([sys.executable, "-c", code], env=os.environ | env, capture_output=True, text=True)

    runnable = [name for name, flags in variants.items() if all(host.get(f[1:]) for f in flags.split(",") if f)]
    with ThreadPoolExecutor(2) as pool:
        for name, result in zip(runnable, pool.map(run, runnable), strict=True):
            assert result.returncode == 0, f"{name}: {result.stderr}"
