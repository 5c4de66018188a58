"""`ldmlt.fit_compressed` on wide and on sparse rows."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import ldmlt
from conftest import (
    assert_near,
    hidden_classes,
    nn_error,
    peak_bytes,
)


def test_a_saved_compressed_metric_opens_without_pickle(tmp_path):
    X, y = hidden_classes()
    metric = ldmlt.fit_compressed(X, y, rank=4)
    np.savez(tmp_path / "metric.npz", **metric._asdict())
    with np.load(tmp_path / "metric.npz", allow_pickle=False) as file:
        assert sorted(file) == ["F", "U", "scale"]
        assert_array_equal(
            ldmlt.transform(X, ldmlt.CompressedMetric(**file)), ldmlt.transform(X, metric)
        )


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("options", [{}, {"tol": 0.5}, dict(ldmlt.PAPER)])
def test_fit_compressed_is_the_same_on_sparse_and_dense_rows(options, standardize):
    X, y = hidden_classes()
    X = np.where(np.abs(X) > 0.5, X, 0)
    options = options | {"rank": 5, "standardize": standardize}
    a, b = (ldmlt.fit_compressed(A, y, **options) for A in (X, sparse.csr_array(X)))
    assert a.U.shape == (X.shape[1], 5)
    assert_near(np.asarray(a), np.asarray(b), 0.005)  # rounding may swap two near neighbours


@pytest.mark.parametrize("options", [{"strength": 0}, dict(ldmlt.PAPER)])
def test_sparse_rows_are_rescaled_only_if_asked(options):
    X, y = hidden_classes()
    X[:, 1] += 2 * y  # so that whitening has nothing to gain
    X *= np.arange(1, 9)
    assert_array_equal(ldmlt.fit_compressed(sparse.csr_matrix(X), y, **options).scale, 1)
    for rows, asked in ((X, {}), (sparse.csr_matrix(X), {"standardize": True})):
        assert_allclose(ldmlt.fit_compressed(rows, y, **options, **asked).scale, X.std(axis=0))


def titles(n, rng):
    """Two titles a product: 6 of 300 words that tell it, and 20 of 300 that each shop picks."""
    telling = np.repeat(rng.integers(300, size=(n, 6)), 2, axis=0)
    words = np.c_[telling, 300 + (300 * rng.random((2 * n, 20)) ** 1.5).astype(int)]
    ends = np.repeat(np.arange(2 * n), words.shape[1]), words.ravel()
    return sparse.csr_array((np.ones(words.size), ends), (2 * n, 600)), np.arange(2 * n) // 2


def test_the_words_that_tell_records_apart_get_more_weight(rng):
    (X, y), (new, products) = titles(700, rng), titles(300, rng)
    weighed, unweighed = (ldmlt.fit_compressed(X, y, standardize=on) for on in (None, False))
    assert np.median(weighed.scale[:300]) < 0.85 * np.median(weighed.scale[300:])
    errors = [nn_error(new.toarray(), products, metric) for metric in (weighed, unweighed)]
    assert errors[0] < 0.5 * errors[1]


def test_a_basis_an_init_a_papers_strategy_or_no_standardizing_leaves_the_columns_unweighed(rng):
    X, y = titles(100, rng)
    plain = ldmlt.fit_compressed(X, y, standardize=False)
    for options in ({"standardize": False}, {"basis": plain.U}, {"init": plain}, ldmlt.PAPER):
        assert_array_equal(ldmlt.fit_compressed(X, y, **options).scale, 1)


def test_a_word_that_the_rows_do_not_hold_keeps_its_weight(rng):
    X, y = titles(100, rng)
    padded = sparse.hstack([X, sparse.csr_array((200, 5000))])
    scale = ldmlt.fit_compressed(padded, y).scale
    assert_array_equal(scale[600:], 1)
    assert_allclose(scale[:600], ldmlt.fit_compressed(X, y).scale, rtol=1e-4)


@pytest.mark.parametrize("options", [{"strength": 0}, dict(ldmlt.PAPER)])
def test_sparse_columns_of_any_fill_get_the_scale_of_dense_ones(options, rng):
    X = rng.normal(size=(300, 40)) * (rng.random((300, 40)) < np.geomspace(0.002, 1, 40))
    X[:, ::3] = X[:, ::3] != 0
    X[:2, 20:] = -9999
    fit = partial(ldmlt.fit_compressed, y=np.arange(300) % 2, rank=2, standardize=True, **options)
    assert_allclose(fit(sparse.csr_array(X)).scale, fit(X).scale)


def test_sparse_columns_may_be_constant_or_far_from_zero():
    X, y = hidden_classes(n=20_000)
    X = np.c_[X + 1e4, np.full(len(y), 0.1)]
    metric = ldmlt.fit_compressed(sparse.csr_matrix(X), y, standardize=True)
    assert nn_error(X[:500], y[:500], metric) < 0.1


def test_a_sparse_dataframe_counts_as_sparse():
    pd = pytest.importorskip("pandas")
    X, y = hidden_classes()
    X = np.where(X > 0.5, X, 0)
    metric = ldmlt.fit_compressed(pd.DataFrame(X).astype(pd.SparseDtype(float, 0)), y)
    assert_array_equal(metric.F, ldmlt.fit_compressed(sparse.csr_matrix(X), y).F)


def test_the_rest_of_the_columns_do_not_drown_what_was_learned(rng):
    y = np.arange(600) % 2
    X = rng.normal(size=(600, 200))
    X[:, 0] += 4 * y
    metric = ldmlt.fit_compressed(X, y, basis=np.eye(200, 2), strength=1)
    inside = np.sum(ldmlt.transform(X, metric, reduced=True).var(axis=0))
    assert inside > X[:, 2:].var(axis=0).sum()
    assert nn_error(X, y, metric) < nn_error(X, y) / 2


def test_the_part_outside_the_basis_counts_alike_in_sparse_and_dense_rows(rng):
    y = np.arange(300) % 3
    X = rng.poisson(2 + (np.arange(80) == y[:, None]) * 4) + 0.1 * rng.random((300, 80))
    options = {"basis": np.eye(80, 4), "strength": 1}
    dense, kept_sparse = (ldmlt.fit_compressed(A, y, **options) for A in (X, sparse.csr_array(X)))
    assert np.linalg.norm(kept_sparse.F - dense.F) < 0.05 * np.linalg.norm(dense.F)


def test_a_basis_that_misses_the_classes_does_no_harm(rng):
    y = np.arange(600) % 2
    for X in rng.normal(size=(6, 600, 12)):
        X[:, :2] += 2.5 * y[:, None]
        metric = ldmlt.fit_compressed(X, y, basis=np.eye(12)[:, 2:6])
        assert nn_error(X, y, metric) < nn_error(X, y) + 0.03


def test_the_default_basis_favours_the_classes_and_the_papers_does_not(rng):
    y = np.arange(600) % 2
    X = rng.normal(size=(600, 20)) * np.r_[0.1, 1.5, 1.2, np.full(17, 0.3)]
    X[:, 0] += y  # parts the classes, but is only third in spread
    default = ldmlt.fit_compressed(X, y, rank=2, standardize=False).U
    paper = ldmlt.fit_compressed(X, y, rank=2, standardize=False, **ldmlt.PAPER).U
    principal = np.linalg.svd(X - X.mean(axis=0), full_matrices=False)[2][:2]
    assert np.linalg.norm(default[0]) > 0.9
    assert_allclose(paper @ paper.T, principal.T @ principal, atol=1e-4)


def test_fit_compressed_learns_in_a_given_basis_and_resumes():
    X, y = hidden_classes()
    basis = np.eye(X.shape[1])[:, :-1]
    metric = ldmlt.fit_compressed(X, y, basis=basis)
    assert_array_equal(metric.U, basis)
    assert_array_equal(metric.scale, 1)
    assert nn_error(X, y, metric) < nn_error(X, y) / 2
    resumed = ldmlt.fit_compressed(X, y, init=metric, max_iter=1)
    assert nn_error(X, y, resumed) < nn_error(X, y) / 2
    with pytest.raises(ValueError, match="basis differs"):
        ldmlt.fit_compressed(X, y, basis=basis[:, :2], init=metric)


def test_wide_sparse_rows_stay_sparse(rng):
    n, d, y = 600, 100_000, np.arange(600) % 3
    columns = np.hstack(
        [rng.integers(d, size=(n, 20)), 10 * y[:, None] + rng.integers(10, size=(n, 3))]
    )
    X = sparse.csr_matrix(
        (np.ones(columns.size), (np.repeat(np.arange(n), 23), columns.ravel())), (n, d)
    )
    found = []
    peak = peak_bytes(lambda: found.append(ldmlt.fit_compressed(X, y, rank=5)))
    assert peak < n * d * 8 / 4
    assert nn_error(ldmlt.transform(X, found[0], reduced=True), y) < 0.02
    with pytest.raises(ValueError, match="12,000 columns"):
        np.asarray(found[0])
