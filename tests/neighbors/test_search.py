import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import neighbors as sk

from dask_gpu_ml import Shards
from dask_gpu_ml.neighbors import KNeighborsTransformer, NearestNeighbors
from dask_gpu_ml.neighbors._batching import block_size
from tests.clusters import never_computes
from tests.neighbors.reference import assert_neighbours, distances, nearest

METRICS = ["euclidean", "sqeuclidean", "cosine", "inner_product", "manhattan", "chebyshev", "minkowski", "haversine"]
RNG = np.random.default_rng(0)
X, Q = RNG.standard_normal((300, 20)), RNG.standard_normal((40, 20))


def cut(array, *lengths):
    return da.from_array(array, chunks=(lengths, -1), asarray=False)


@settings(max_examples=25)
@given(st.data())
def test_any_partitioning_k_and_metric_gives_the_reference_and_the_same_bits(anywhere, data):
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    metric = data.draw(st.sampled_from(METRICS))
    lengths = data.draw(st.lists(st.integers(0, 90), min_size=1, max_size=6).filter(sum))
    d = 2 if metric == "haversine" else data.draw(st.sampled_from([1, 3, 17]))
    rows = rng.uniform(-1.49, 1.49, (sum(lengths) + 9, d)).round(data.draw(st.sampled_from([0, 1, 9])))
    X, Q = rows[9:].astype(data.draw(st.sampled_from(["f4", "f8"]))), rows[:9]
    k = data.draw(st.integers(1, len(X)))
    model = NearestNeighbors(n_neighbors=k, metric=metric, p=2.5)
    found = dask.compute(*model.fit(cut(X, *lengths)).kneighbors(cut(Q, 4, 0, 5)))
    assert_neighbours(found, Q, X, metric, 2.5)
    with dask.config.set(scheduler="sync"):
        np.testing.assert_equal(found, model.set_params(algorithm="brute").fit(np.asfortranarray(X)).kneighbors(Q))


@pytest.mark.parametrize("width", [2, 256])
def test_float32_far_from_the_origin(anywhere, width):
    rows = np.zeros((4, width), "f4")
    rows[:, :2] = 10000 + np.array([[100, 100], [4, 6], [1, 2], [0, 0]])
    model = NearestNeighbors(n_neighbors=4, metric="sqeuclidean").fit(cut(rows, 1, 3))
    np.testing.assert_equal(model.kneighbors(rows[3:]), ([[0, 5, 52, 20000]], [[3, 2, 1, 0]]))
    assert model.radius_neighbors(rows[3:], 1, return_distance=False)[0].tolist() == [3]


def test_positions_beyond_int32(anywhere):
    import dataclasses

    model = NearestNeighbors(n_neighbors=3).fit(X[:1] + 100)
    model._index = dataclasses.replace(model._index, n_rows=1 << 32)
    rows = model.partial_fit(cut(X, 100, 200)).kneighbors(Q, return_distance=False)
    np.testing.assert_array_equal(rows, nearest(Q, X, 3)[1] + (1 << 32), strict=True)


def test_k_may_exceed_a_partition_but_not_the_index(anywhere):
    model = NearestNeighbors().fit(cut(X[:10], 2, 0, 8))
    for k in (5, 10):
        assert_neighbours(model.kneighbors(Q, k), Q, X[:10])
    with pytest.raises(ValueError, match="n_neighbors = 11, n_samples_fit = 10"):
        model.kneighbors(Q, 11)
    with pytest.raises(ValueError, match="n_neighbors < n_samples_fit"):
        model.kneighbors(n_neighbors=10)


def test_k_of_4096(anywhere):
    rows = np.random.default_rng(1).standard_normal((5000, 20))
    assert_neighbours(NearestNeighbors(n_neighbors=4096).fit(cut(rows, 2000, 3000)).kneighbors(Q[:3]), Q[:3], rows)


@pytest.mark.parametrize("lengths", [(5,), (1, 1, 1, 1, 1), (2, 3), (4, 1)])
def test_ties_go_to_the_lowest_rows(anywhere, lengths):
    rows = np.array([[5, 5], [1, 0], [0, 1], [-1, 0], [0, -1]])
    assert NearestNeighbors(n_neighbors=2).fit(cut(rows, *lengths)).kneighbors([[0, 0]])[1].tolist() == [[1, 2]]


def test_own_rows_are_left_out_by_identity(anywhere):
    rows = np.r_[np.zeros((5, 20)), X[:20]]
    model = NearestNeighbors(n_neighbors=2).fit(cut(rows, 3, 0, 22))
    table = distances(rows, rows)
    np.fill_diagonal(table, np.inf)
    expected = table.argsort(axis=1, kind="stable")
    _, indices = model.kneighbors()
    assert indices.chunks == ((3, 0, 22), (2,))
    np.testing.assert_array_equal(indices, expected[:, :2])
    lengths, indices = dask.compute(*model.kneighbors(include_self=True))
    np.testing.assert_array_equal(indices, np.c_[np.arange(25), expected[:, 0]])
    assert not lengths[:, 0].any()
    assert model.radius_neighbors(radius=0, return_distance=False).compute()[3].tolist() == [0, 1, 2, 4]


def test_like_in_like_out(anywhere):
    frame, queries = (pd.DataFrame(A, index=np.arange(len(A)) * 10).add_prefix("c") for A in (X, Q))
    model = NearestNeighbors(n_neighbors=3).fit(dd.from_pandas(frame, 3))
    expected = nearest(Q, X, 3)[1]
    lazy = dd.from_pandas(queries, 2)
    found = model.kneighbors(lazy)[1]
    assert found.divisions == lazy.divisions
    pd.testing.assert_frame_equal(found.compute(), pd.DataFrame(expected, index=queries.index))
    np.testing.assert_array_equal(model.kneighbors(queries)[1], expected, strict=True)
    np.testing.assert_array_equal(model.kneighbors(Shards.from_data(queries, 3))[1].collect(), expected)
    own = model.kneighbors(return_distance=False).compute()
    pd.testing.assert_frame_equal(own, pd.DataFrame(nearest(X, X, 4)[1][:, 1:], index=frame.index))
    assert model.radius_neighbors(lazy, 5.0)[0].compute().index.equals(queries.index)


def test_blocks_of_queries_grow_where_each_is_cheap_and_its_result_small():
    assert block_size(10**6, 128, 10) == block_size(10**6, 2, 1000) == block_size(10**6, 2, 0) == 2048
    assert 2048 < block_size(10**4, 32, 10) < block_size(10**6, 2, 10) < 60_000


def test_small_partitions_of_queries_are_searched_together(anywhere, monkeypatch):
    monkeypatch.setattr("dask_gpu_ml.neighbors._base.block_size", lambda *sizes: 2048)
    rng = np.random.default_rng(0)
    queries, lengths = rng.standard_normal((5000, X.shape[1])), (0, 700, 0, 700, 700, 2500, 1, 399, 0)
    model = NearestNeighbors().fit(X)
    distances, indices = model.kneighbors(da.from_array(queries, (lengths, -1)))
    assert indices.chunks[0] == lengths
    assert [len(block) for block in dask.compute(*indices.to_delayed().ravel())] == list(lengths)
    assert_neighbours(dask.compute(distances, indices), queries, X)
    if anywhere != "host":
        assert sum(dask.utils.key_split(key) == "join-queries" for key in indices.dask) == 4
    queries[800, 1] = np.nan
    with pytest.raises(ValueError, match="row 100 of partition 3"):
        dask.compute(model.kneighbors(da.from_array(queries, (lengths, -1))))


def test_a_search_of_dask_queries_is_lazy():
    model = NearestNeighbors().fit(X)
    with never_computes():
        lengths, _ = model.kneighbors(cut(Q, 15, 25))
    assert lengths.chunks == ((15, 25), (5,))


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
@pytest.mark.parametrize("sparse", [False, True])
def test_radius_and_graphs_equal_scikit_learns(anywhere, metric, sparse):
    rows, queries = (np.where(abs(A) > 0.5, A, 0) for A in (X, Q))
    rows[7] = 0
    radius = np.quantile(distances(queries, rows, metric), 0.05)
    theirs = sk.NearestNeighbors(radius=radius, metric=metric).fit(rows)
    form = scipy.sparse.csr_matrix if sparse else np.asarray
    ours = NearestNeighbors(radius=radius, metric=metric).fit(cut(form(rows), 100, 200))
    for found, expected in zip(
        ours.radius_neighbors(form(queries)), theirs.radius_neighbors(queries, sort_results=True), strict=True
    ):
        np.testing.assert_allclose(np.concatenate(found), np.concatenate(expected), atol=1e-12)
        assert list(map(len, found)) == list(map(len, expected))
    for method in ("kneighbors_graph", "radius_neighbors_graph"):
        graph = getattr(ours, method)(cut(form(queries), 10, 30), mode="distance")
        assert graph.chunks == ((10, 30), (300,))
        assert abs(graph.compute() - getattr(theirs, method)(queries, mode="distance")).max() < 1e-12
    assert (ours.radius_neighbors_graph().compute() != theirs.radius_neighbors_graph()).nnz == 0


def test_the_boundary_is_within_the_radius():
    for metric in METRICS:
        rows = X[:, :2] / 3
        model = NearestNeighbors(metric=metric, p=3).fit(rows)
        lengths, indices = model.kneighbors(Q[:9, :2] / 3, 7)
        for q, length, expected in zip(Q[:9, :2] / 3, lengths[:, -1], indices, strict=True):
            np.testing.assert_array_equal(model.radius_neighbors([q], length)[1][0], expected)


def test_a_zero_vector_under_cosine_is_at_distance_one_from_everything():
    rows = np.array([[1.0, 0], [0, 0], [-1, 0], [0, 2]])
    model = NearestNeighbors(n_neighbors=4, metric="cosine").fit(rows)
    np.testing.assert_equal(model.kneighbors([[0, 0], [3, 0]]), ([[1] * 4, [0, 1, 1, 2]], [[0, 1, 2, 3], [0, 1, 3, 2]]))


@pytest.mark.parametrize("mode", ["distance", "connectivity"])
def test_the_transformer_equals_scikit_learns(anywhere, mode):
    ours, theirs = KNeighborsTransformer(mode=mode), sk.KNeighborsTransformer(mode=mode, algorithm="kd_tree")
    found, expected = ours.fit_transform(cut(X, 100, 200)).compute(), theirs.fit_transform(X)
    np.testing.assert_array_equal(found.indices, expected.indices)
    np.testing.assert_allclose(found.data, expected.data)
    assert abs(ours.transform(Q) - theirs.transform(Q)).max() < 1e-12


def test_partial_fit_adds_rows_and_rebuilds_nothing(anywhere):
    model = NearestNeighbors().partial_fit(cut(X[:100], 50, 50))
    before = model._index.segments().keys
    model.partial_fit(X[100:103]).partial_fit(cut(X[103:], 197))
    assert model._index.segments().keys[: len(before)] == before
    assert_neighbours(model.kneighbors(Q), Q, X)
    np.testing.assert_array_equal(model.kneighbors(return_distance=False), nearest(X, X, 6)[1][:, 1:])


def test_a_long_search_shows_the_time_left(anywhere, capsys, monkeypatch):
    monkeypatch.setattr("dask_gpu_ml.locality._progress._QUIET_SECONDS", 0)
    model = NearestNeighbors().fit(X)
    with dask.config.set({"gpu-ml.progress": True}):
        found = model.kneighbors(np.tile(Q, (200, 1)))
    assert_neighbours([each[-40:] for each in found], Q, X)
    assert "kneighbors: 100%" in (shown := capsys.readouterr().err)
    assert "left" in shown
