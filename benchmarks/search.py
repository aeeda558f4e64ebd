"""Exact search against faiss's flat index, scikit-learn, scikit-learn-intelex and SciPy.

Indexes are built before the clock starts, for the peers too; ``fit`` has its own rows.
"""

import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import dask
import numpy as np
from scipy.spatial import cKDTree
from scipy.spatial.distance import cdist
from sklearn import neighbors as sk

from dask_gpu_ml.neighbors import KNeighborsClassifier, NearestNeighbors

from .datasets import fashion_mnist
from .harness import CORES, Bench, Work

_CHECKED_PRODUCTS = 4e9  # how many queries are checked follows from this

Make = Callable[[np.random.Generator, int, int], np.ndarray]


def normal(rng: np.random.Generator, n: int, d: int) -> np.ndarray:
    return rng.standard_normal((n, d), np.float32)


def rank_three(rng: np.random.Generator, n: int, d: int) -> np.ndarray:
    return normal(rng, n, 3) @ normal(rng, 3, d)


HARD: dict[str, Make] = {
    "4 tight clusters": lambda rng, n, d: normal(rng, n, d) + 100 * normal(rng, 4, d)[rng.integers(4, size=n)],
    "1,000 tight clusters": lambda rng, n, d: (
        normal(rng, n, d) + 100 * normal(rng, 1000, d)[rng.integers(1000, size=n)]
    ),
    "one dominant column": lambda rng, n, d: normal(rng, n, d) * np.r_[1000, np.ones(d - 1)],
    "many duplicates": lambda rng, n, d: normal(rng, 1 + n // 100, d)[rng.integers(1 + n // 100, size=n)],
    "sorted rows": lambda rng, n, d: normal(rng, n, d) + np.linspace(30, 0, n)[:, None],
    "heavy tails": lambda rng, n, d: rng.standard_cauchy((n, d)),
}


class Case(NamedTuple):
    name: str
    target: str
    n: int
    d: int
    queries: int = 2000
    k: int = 10
    metric: str = "euclidean"
    dtype: str = "float32"
    make: Make = normal

    def data(self, bench: Bench) -> tuple[np.ndarray, np.ndarray]:
        n, m = max(bench.rows(self.n), self.k), bench.rows(self.queries)
        rng = np.random.default_rng(0)
        rows = self.make(rng, n + m, self.d).astype(self.dtype, copy=False)
        asked = rng.choice(n + m, m, replace=False)
        return np.delete(rows, asked, axis=0), rows[asked]


def cases() -> Iterator[Case]:
    for n, d in ((400_000, 32), (200_000, 100), (50_000, 768), (25_000, 1536)):
        yield Case(f"shape: {n:,} x {d:,}", "3x", n, d)
    yield Case("shape: 200,000 x 128, 1,000 queries, k = 20", "3x", 200_000, 128, 1000, 20)
    yield Case("shape: 200,000 x 128 float64", "3x", 200_000, 128, dtype="float64")
    for metric in ("sqeuclidean", "cosine", "inner_product"):
        yield Case(f"metric: {metric}, 200,000 x 128", "3x", 200_000, 128, metric=metric)
    yield Case("metric: manhattan, 100,000 x 128", "2x", 100_000, 128, 1000, metric="manhattan")
    yield Case("large k: 100", "2.5x", 200_000, 128, k=100)
    yield Case("large k: 1,000", "1.5x", 200_000, 128, k=1000)
    for name, make in HARD.items():
        yield Case(f"hard: {name}", "2x" if "clusters" in name else "1x", 200_000, 128, make=make)
    yield Case("few directions: 500,000 x 10 of rank 3", "1x", 500_000, 10, 50_000, dtype="float64", make=rank_three)
    for d in (2, 4, 8):
        yield Case(f"few columns: 1,000,000 x {d}", "1x", 1_000_000, d, 100_000, dtype="float64")


def faiss_search(X: np.ndarray, Q: np.ndarray, k: int, metric: str) -> Work:
    import faiss

    def prepared(rows: np.ndarray) -> np.ndarray:
        rows = rows.astype(np.float32, copy=metric == "cosine")
        if metric == "cosine":
            faiss.normalize_L2(rows)
        return rows

    faiss.omp_set_num_threads(CORES)
    kinds = {"manhattan": faiss.METRIC_L1} | dict.fromkeys(("cosine", "inner_product"), faiss.METRIC_INNER_PRODUCT)
    index = faiss.IndexFlat(X.shape[1], kinds.get(metric, faiss.METRIC_L2))
    index.add(prepared(X))
    return lambda: index.search(prepared(Q), k)


def peers(bench: Bench, X: np.ndarray, Q: np.ndarray, k: int, metric: str = "euclidean") -> dict[str, Work]:
    if not bench.peers:
        return {}
    from sklearnex import neighbors as intelex

    logging.getLogger("sklearnex").setLevel(logging.ERROR)
    few = X.shape[1] <= 15
    tree = cKDTree(X) if few else None
    found = {"cKDTree": lambda: tree.query(Q, k, workers=CORES)} if tree else {"faiss": faiss_search(X, Q, k, metric)}
    for name, library in {"intelex": intelex, "scikit-learn": sk}.items():
        if metric != "inner_product":
            options = {"algorithm": "kd_tree", "n_jobs": CORES} if few else {"algorithm": "brute"}
            model = library.NearestNeighbors(n_neighbors=k, metric=metric, **options).fit(X)
            found[name] = functools.partial(model.kneighbors, Q)
    return found


def checker(X: np.ndarray, Q: np.ndarray, k: int, metric: str = "euclidean") -> Callable[[Any], tuple[bool, str]]:
    """Compares a sample of the queries with direct float64 arithmetic. Rows may swap only within 1e-12."""
    which = np.unique(np.linspace(0, len(Q) - 1, min(32, 1 + int(_CHECKED_PRODUCTS / X.size))).astype(int))
    sample, name = Q[which].astype(np.float64), {"manhattan": "cityblock"}.get(metric, metric)
    blocks = np.array_split(X, 1 + X.size // 100_000)
    table = np.hstack([-sample @ b.T if metric == "inner_product" else cdist(sample, b, name) for b in blocks])
    best = np.sort(np.partition(table, k - 1)[:, :k])

    def check(found: Any) -> tuple[bool, str]:
        distances, rows = (each[which] for each in found)
        right = all(np.allclose(each, best, 1e-12, 1e-12) for each in (distances, np.take_along_axis(table, rows, 1)))
        return right and bool(np.diff(np.sort(rows)).all()), f"exact on {len(which)} queries"

    return check


def whole_number_checker(X: np.ndarray, Q: np.ndarray, k: int) -> Callable[[Any], tuple[bool, str]]:
    """For small whole numbers a float64 product is exact, so every query can be checked, ties included."""
    wide = X.astype(np.float64)
    ranks = (wide * wide).sum(1) * len(X) + np.arange(len(X))
    blocks = (
        ranks - 2.0 * len(X) * block.astype(np.float64) @ wide.T for block in np.array_split(Q, 1 + len(Q) // 500)
    )
    expected = np.vstack([np.sort(np.partition(block, k - 1)[:, :k]) % len(X) for block in blocks])
    return lambda found: (np.array_equal(found[1], expected), f"identical on all {len(Q):,} queries")


def fitted(bench: Bench, X: np.ndarray, partitions: int = 2 * CORES, **options: Any) -> NearestNeighbors:
    rows = bench.persisted(X, partitions)
    return bench.on_cluster(lambda: NearestNeighbors(**options).fit(rows))()


def ours(
    bench: Bench, X: np.ndarray, Q: np.ndarray, k: int, metric: str = "euclidean", partitions: int = 2 * CORES
) -> dict[str, Work]:
    here, there = NearestNeighbors(metric=metric).fit(X), fitted(bench, X, partitions, metric=metric)
    return {"cluster": bench.on_cluster(lambda: there.kneighbors(Q, k)), "in memory": lambda: here.kneighbors(Q, k)}


def against_peers(bench: Bench, name: str, target: str, X: Any, Q: Any, k: int, metric: str = "euclidean") -> None:
    problem = X, Q, k, metric
    bench.compare(name, ours(bench, *problem), peers(bench, *problem), checker(*problem), target)


def real_data(bench: Bench) -> None:
    if bench.wanted(name := "main: Fashion-MNIST"):
        X, Q = (fashion_mnist(s)[: bench.rows(n)].astype(np.float32) for s, n in (("train", 60_000), ("t10k", 10_000)))
        bench.compare(name, ours(bench, X, Q, 10), peers(bench, X, Q, 10), whole_number_checker(X, Q, 10), "3x")
    if bench.scale >= 1 and bench.wanted(name := "embeddings: all-MiniLM-L6-v2, cosine"):
        from .embeddings import sentence_embeddings

        rows = sentence_embeddings()
        against_peers(bench, name, "3x", np.delete(rows, np.s_[::5], axis=0), rows[::5].copy(), 10, "cosine")


def a_million_rows(bench: Bench) -> None:
    names = [f"main: 1M x 128{what}" for what in (", 10,000 queries", ", fit", ", memory", ", one query")]
    if not any(map(bench.wanted, names)):
        return
    X, Q = Case("", "", 1_000_000, 128, 10_000).data(bench)
    searches = ours(bench, X, Q, 10)
    if bench.wanted(names[0]):
        searches["cluster, host placement"] = bench.on_cluster(searches["cluster"], placement="host")
        bench.compare(names[0], searches, peers(bench, X, Q, 10), checker(X, Q, 10), "3x; host within 30%")
    rows = bench.persisted(X)
    fit = bench.on_cluster(lambda: NearestNeighbors().fit(rows))
    if bench.wanted(names[1]):
        fits = {"cluster": fit, "in memory": lambda: NearestNeighbors().fit(X)}
        bench.compare(names[1], fits, {}, target="a fifth of the search")
    if bench.wanted(names[2]):
        searches["cluster"]()
        extra = bench.extra_memory(bench.on_cluster(lambda: fit().kneighbors(Q, 10)))
        allowed = 0.35 * X.nbytes / CORES + 300e6
        bench.report(names[2], f"{extra / 1e6:.0f} MB per worker to fit and search", f"{allowed / 1e6:.0f} MB")
    if bench.wanted(names[3]):
        one = ours(bench, X, Q[:1], 10)
        bench.compare(names[3], one, peers(bench, X, Q[:1], 10), checker(X, Q[:1], 10), "2x; two round trips more")
        bench.compare("a scheduler round trip", {"submit": lambda: bench.client.submit(int, pure=False).result()}, {})


def variations(bench: Bench) -> None:
    """Against our own plain search."""
    names = "variations: predict, radius and graph", "variations: partitions", "variations: tenfold"
    if not any(map(bench.wanted, names)):
        return
    X, Q = Case("", "", 400_000, 128, 4000).data(bench)
    model = fitted(bench, X, n_neighbors=10)

    def compare(name: str, target: str, works: dict[str, Work]) -> None:
        works = {"plain search": lambda: model.kneighbors(Q), **works}
        bench.compare(name, {label: bench.on_cluster(work) for label, work in works.items()}, {}, target=target)

    if bench.wanted(names[0]):
        labelled = bench.persisted(X), bench.persisted(np.arange(len(X)) % 10)
        classifier = bench.on_cluster(lambda: KNeighborsClassifier(10).fit(*labelled))()
        radius = np.quantile(bench.on_cluster(lambda: model.kneighbors(Q))()[0][:, -1], 0.3)
        works = {
            "predict": lambda: classifier.predict(Q),
            "radius_neighbors": lambda: model.radius_neighbors(Q, radius),
            "kneighbors_graph": lambda: model.kneighbors_graph(Q),
        }
        compare(names[0], "within 20%", works)
    if bench.wanted(names[1]):
        models = {n: fitted(bench, X, n, n_neighbors=10) for n in (2, 200)}
        works = {f"index in {n}": functools.partial(each.kneighbors, Q) for n, each in models.items()}
        for n in (2, 200):
            works[f"queries in {n}"] = lambda q=bench.persisted(Q, n): dask.compute(*model.kneighbors(q))  # noqa: B008
        compare(names[1], "within 25%", works)
        more = {n: bench.persisted(np.tile(Q, (5, 1)), n) for n in (2, 200)}
        works = {f"in {n}": bench.on_cluster(lambda q=q: dask.compute(*model.kneighbors(q))) for n, q in more.items()}
        bench.compare(f"{names[1]} of {5 * len(Q):,} queries", works, {}, target="within 25%")
    if bench.wanted(names[2]):
        small = fitted(bench, X[: len(X) // 10], n_neighbors=10)
        works = {
            "a tenth of the rows": lambda: small.kneighbors(Q),
            "a tenth of the queries": lambda: model.kneighbors(Q[: 1 + len(Q) // 10]),
        }
        compare(names[2], "at most ten times", works)
        peaks = []
        for n, times in ((len(X) // 10, 1), (len(X), 1), (len(X), 10)):
            problem = bench.persisted(X[:n]), np.tile(Q, (times, 1))
            work = bench.on_cluster(lambda p=problem: NearestNeighbors().fit(p[0]).kneighbors(p[1], 10))
            peaks.append(f"{bench.extra_memory(work) / 1e6:.0f} MB for {n:,} rows and {times * len(Q):,} queries")
        bench.report(f"{names[2]}, memory per worker", "; ".join(peaks), "at most ten times")


def many_queries(bench: Bench) -> None:
    """A small index, which the workers copy."""
    for n, d, m, partitions in ((20_000, 64, 200_000, 4), (20_000, 64, 200_000, 1), (100_000, 2, 1_000_000, 4)):
        if bench.wanted(name := f"many queries: {n:,} x {d} in {partitions}, {m:,} queries"):
            X, Q = Case("", "", n, d, m, dtype="float32" if d > 8 else "float64").data(bench)
            searches = ours(bench, X, Q, 10, partitions=partitions)
            bench.compare(name, searches, peers(bench, X, Q, 10), checker(X, Q, 10), "3x" if d > 8 else "1x")


def small_inputs(bench: Bench) -> None:
    for d in (4, 32, 256):
        if bench.wanted(name := f"small: fit and search 1,000 x {d} in memory"):
            X, Q = np.random.default_rng(0).standard_normal((2, 1000, d))

            def both(estimator: Any, X: np.ndarray = X, Q: np.ndarray = Q) -> Work:
                return lambda: estimator().fit(X).kneighbors(Q)

            works = {"in memory": both(NearestNeighbors)}, {"scikit-learn": both(sk.NearestNeighbors)}
            bench.compare(name, *works, checker(X, Q, 5), "1x")


def run(bench: Bench) -> None:
    real_data(bench)
    a_million_rows(bench)
    for case in cases():
        if bench.wanted(case.name):
            against_peers(bench, case.name, case.target, *case.data(bench), case.k, case.metric)
    many_queries(bench)
    variations(bench)
    small_inputs(bench)
    if bench.scale >= 1 and bench.wanted(name := "main: first search"):
        setup = "from dask_gpu_ml.neighbors import NearestNeighbors; X = np.random.rand(20_000, 64)"
        bench.first_call(
            name, f"{setup}; rows = persisted(client, X)", "NearestNeighbors().fit(rows).kneighbors(X[:9])"
        )
