"""`components` and `transform`, which both modules have."""

import numpy as np
import pytest
from fits import (
    both,
)
from numpy.testing import assert_allclose, assert_array_equal

import ldmlt
import smml
from conftest import (
    random_metric,
)


@both
@pytest.mark.parametrize("rank", [6, 2, 0])
def test_components_are_accurate_in_any_units(module, rank, rng):
    units, A = np.geomspace(1e-8, 1e8, 6), rng.normal(size=(rank, 6))
    M, X = A.T @ A / np.outer(units, units), rng.normal(size=(5, 6))
    L = module.components(M)
    assert L.shape == (rank, 6)
    assert_allclose((L * units).T @ (L * units), A.T @ A, atol=1e-10)
    assert_allclose(np.sum(module.transform(X * units, M) ** 2, 1), np.sum((X @ A.T) ** 2, 1))
    assert module.components(M, 3).shape == (3, 6)


@both
def test_cut_components_are_the_leading_ones_with_fixed_signs(module, rng):
    M = random_metric(6, rng, 0.1, 9)
    w, U = np.linalg.eigh(M)
    L = module.components(M, 2)
    assert_allclose(L.T @ L, U[:, -2:] * w[-2:] @ U[:, -2:].T, atol=1e-10)
    order = rng.permutation(6)
    assert_allclose(module.components(M[np.ix_(order, order)], 2), L[:, order], atol=1e-10)


@both
def test_components_with_x_spread_it_most_in_any_units(module, rng):
    M, X = random_metric(6, rng, 0.1, 9), rng.normal(size=(200, 6)) * np.arange(1, 7) + 50
    plot = X @ module.components(M, 2, X=X).T
    spread = np.linalg.eigvalsh(np.cov(module.transform(X, M).T))
    assert_allclose(np.cov(plot.T), np.diag(spread[:-3:-1]), atol=1e-8)
    units = np.geomspace(1e8, 1e-8, 6)
    L = module.components(M / np.outer(units, units), 2, X=X * units)
    assert_allclose(X * units @ L.T, plot)


def released_transform(X, M):
    """The coordinates that releases have given, and that users have stored."""
    root = np.sqrt(M.diagonal())
    C = M / root / root[:, None]
    values, vectors = np.linalg.eigh((C + C.T) / 2)
    L = (vectors * np.sqrt(values)).T * root
    L = np.linalg.eigh(L @ L.T)[1][:, ::-1].T @ L
    return X @ L.T * np.sign(L[np.arange(len(L)), np.abs(L / root).argmax(axis=1)])


@both
@pytest.mark.parametrize("kind", ["plain", "units"])
def test_transform_keeps_its_coordinates(module, kind, rng):
    for _ in range(20):
        X, M = rng.normal(size=(9, 6)), random_metric(6, rng, 0.1, 9)
        if kind == "units":
            units = np.geomspace(1e-2, 1e2, 6)
            X, M = X * units, M / np.outer(units, units)
        assert_allclose(module.transform(X, M), released_transform(X, M), atol=1e-5)


@both
@pytest.mark.parametrize("kind", ["tied values", "tied signs", "far units"])
def test_rounding_does_not_pick_the_axes(module, kind, rng):
    for X in rng.normal(size=(20, 9, 40)):
        M = np.eye(40) + np.outer(X[0], X[0])
        if kind == "tied signs":  # as the two columns of a yes-or-no category give
            M, swap = random_metric(40, rng, 0.1, 9), [1, 0, *range(2, 40)]
            M += M[swap][:, swap]
        if kind == "far units":
            units = rng.permutation(np.geomspace(1, 1e10, 40))
            X, M = X * units, random_metric(40, rng, 0.1, 9) / np.outer(units, units)
        noise = 1e-16 * rng.normal(size=M.shape)
        elsewhere = module.transform(X, M * (1 + noise + noise.T))
        assert_allclose(elsewhere, module.transform(X, M), atol=0.05)


def test_a_metric_with_names_refuses_other_columns(rng):
    pd = pytest.importorskip("pandas")
    table = pd.DataFrame(rng.normal(size=(9, 3)), columns=["age", "pay", "visits"])
    M = random_metric(3, rng, 0.1, 9)
    named = pd.DataFrame(M, table.columns, table.columns)
    for call in (
        ldmlt.transform,
        smml.transform,
        lambda X, M: ldmlt.components(M, X=X),
        lambda X, M: ldmlt.distances(X, np.eye(3), M),
        lambda X, M: ldmlt.distances(np.eye(3), X, M),
    ):
        for rows, metric in (
            (table, named),
            (table.to_numpy(), named),
            (table, pd.DataFrame(M)),
            (table.set_axis([1, 2, 3], axis=1), pd.DataFrame(M)),
        ):
            assert_array_equal(call(rows, metric), call(table.to_numpy(), M))
        with pytest.raises(ValueError, match="[XY].*'age'.*M.*'visits'"):
            call(table.iloc[:, ::-1], named)


@both
def test_names_that_are_numbers_may_come_back_as_text(module, rng):
    pd = pytest.importorskip("pandas")
    table = pd.DataFrame(rng.normal(size=(9, 3)), columns=[400, 402, 404])
    M = pd.DataFrame(np.diag([1.0, 2, 3]), columns=["400", "402", "404"])
    assert_array_equal(module.transform(table, M), module.transform(table, M.to_numpy()))
    with pytest.raises(ValueError, match="X.*'400'.*M.*'404'"):
        module.transform(table.iloc[:, ::-1], M)
