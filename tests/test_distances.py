"""`ldmlt.distances`, under dense and compressed metrics."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist

import ldmlt
from conftest import (
    embedded,
    naive_distances,
    orthonormal,
    peak_bytes,
    random_metric,
)


@pytest.mark.parametrize("first", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize("second", [np.asarray, sparse.coo_array])
def test_compressed_distances_are_those_of_the_dense_metric(first, second, rng):
    U, F = orthonormal(9, 3, rng), random_metric(3, rng, 0, 5)
    metric, X = ldmlt.CompressedMetric(U, F, rng.uniform(0.5, 9, 9)), rng.normal(size=(20, 9))
    D = ldmlt.distances(first(X[:8]), second(X), metric)
    assert_allclose(D, naive_distances(X, np.asarray(metric))[:8], rtol=0, atol=1e-11)
    assert D.min() >= 0


def test_distances_are_accurate_far_from_the_origin_and_in_any_units(rng):
    units = np.geomspace(1e-8, 1e8, 5)
    X = (rng.normal(size=(300, 5)) + 1e6) * units
    M = random_metric(5, rng, 0, 3) / np.outer(units, units)
    D = ldmlt.distances(X, X[:40], M)
    assert_allclose(D, naive_distances(X, M)[:, :40], rtol=0, atol=1e-9)
    assert D.min() >= 0


@pytest.mark.parametrize("kind", ["dense", "compressed", "sparse"])
def test_distances_of_a_table_to_itself_suit_tools_that_take_them_precomputed(kind, rng):
    X = rng.normal(size=(1100, 9)) + 3  # more than one block
    X[7] = X[1000]
    metric = ldmlt.CompressedMetric(orthonormal(9, 3, rng), np.diag([0.1, 2, 5]), np.full(9, 2.0))
    rows = sparse.csr_array(X) if kind == "sparse" else X
    D = ldmlt.distances(rows, rows.copy(), np.asarray(metric) if kind == "dense" else metric)
    assert_array_equal(D, D.T)
    assert not D.diagonal().any() and D[7, 1000] == 0
    assert_allclose(D, cdist(*[embedded(X, metric)] * 2, "sqeuclidean"), atol=1e-9)


@pytest.mark.parametrize("kind", ["dense", "compressed", "sparse"])
def test_distances_are_accurate_where_most_rows_hold_a_huge_code(kind, rng):
    X = rng.normal(size=(200, 4))
    X[:120, 2] = 999_999_999
    metric = ldmlt.CompressedMetric(orthonormal(4, 2, rng), np.diag([0.5, 3]), np.arange(1.0, 5))
    rows = sparse.csr_array(X) if kind == "sparse" else X
    D = ldmlt.distances(rows[100:], rows, np.asarray(metric) if kind == "dense" else metric)
    assert_allclose(D, naive_distances(X, np.asarray(metric))[100:], rtol=1e-9)


def test_distances_keep_sparse_rows_sparse(rng):
    n, d = 500, 50_000
    X = sparse.csr_matrix((np.ones(n * 20), rng.integers(d, size=n * 20), np.arange(n + 1) * 20))
    metric = ldmlt.CompressedMetric(orthonormal(X.shape[1], 3, rng), np.eye(3), np.ones(X.shape[1]))
    assert peak_bytes(lambda: ldmlt.distances(X[:100], X, metric)) < n * d * 8 / 20


def test_distances_refuse_columns_that_differ():
    with pytest.raises(ValueError, match="Y has 2 columns, but X has 3"):
        ldmlt.distances(np.eye(3), np.eye(2), np.eye(3))
    with pytest.raises(ValueError, match=r"Y\[0, 1\] is nan"):
        ldmlt.distances(np.eye(2), [[0, np.nan]], np.eye(2))
    table = pytest.importorskip("pandas").DataFrame(np.eye(2), columns=["age", "pay"])
    with pytest.raises(ValueError, match="Y.*'age'.*X.*'pay'"):
        ldmlt.distances(table, table[["pay", "age"]], np.eye(2))
