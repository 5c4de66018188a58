"""More rows give a longer fit, and a better metric."""

from functools import partial

import numpy as np
import pytest
from fits import from_labels

import ldmlt
import smml
from conftest import chunked, hidden_classes, nn_error


def ledger(n):
    """The class shows only in what is left of two large amounts, which takes many steps to find."""
    rng = np.random.default_rng(0)
    y = rng.integers(4, size=n)
    X = rng.normal(size=(n, 6))
    X[:, 1] = X[:, 0] + 0.04 * (y + 0.1 * X[:, 1])
    return X, y


def error_on_new_rows(fit, n):
    X, y = ledger(n + 1000)
    return nn_error(X[n:], y[n:], fit(X[:n], y[:n]))


def in_chunks(X, y):
    return ldmlt.fit_stream(chunked(X, y, 1000))


FITS = {
    "classes": ldmlt.fit,
    "a strength": partial(ldmlt.fit, strength=1),
    "ranking": partial(ldmlt.fit, strategy="ranking"),
    "regression": ldmlt.fit_regression,
    "label sets": lambda X, y: ldmlt.fit(X, np.c_[y % 2, y // 2]),
    "groups": lambda X, y: ldmlt.fit(X, y, groups=np.arange(len(y)) // 50),
    "compressed": ldmlt.fit_compressed,
    "stream": in_chunks,
    "smml": smml.fit,
    "smml at rank 2": partial(smml.fit, rank=2),
}


@pytest.mark.parametrize("name", FITS)
def test_a_fit_on_many_rows_does_not_stop_early(name):
    assert error_on_new_rows(FITS[name], 8000) < 0.1


@from_labels
def test_max_iter_trades_accuracy_for_time(fit):
    short, long = (error_on_new_rows(partial(fit, max_iter=count), 8000) for count in (3, 40))
    assert short > 0.4 and long < 0.1


@from_labels
def test_the_cycles_grow_as_the_root_of_the_rows_that_have_a_classmate(fit):
    def cycles(n, lone=0):
        X, y = hidden_classes(n + lone)
        y[n:] = 3 + np.arange(lone)
        seen = []
        fit(X, y, callback=seen.append)
        return len(seen)

    assert cycles(3200) - cycles(800) == pytest.approx(20 - 10, abs=1)
    assert cycles(800, lone=2400) == pytest.approx(cycles(800), abs=1)
    assert cycles(60_000) < 40


@from_labels
def test_later_samples_show_detail_that_is_finer_than_the_first(fit, rng):
    """The class is a stripe of column 0, far narrower than the gaps among a thousand rows."""
    X = rng.random((64_000, 2))
    y = (X[:, 0] * 120).astype(int) % 3
    assert nn_error(X[:4000], y[:4000], fit(X[4000:], y[4000:])) < 0.25


@from_labels
@pytest.mark.parametrize("max_iter", [32, 150])
def test_a_long_fit_leaves_dependent_columns_a_semidefinite_metric(fit, max_iter):
    X, y = ledger(6000)
    X = np.c_[X, X[:, 0] - X[:, 1], X[:, 2] + X[:, 3], X[:, 2]]
    M = fit(X, y, max_iter=max_iter)
    root = np.sqrt(M.diagonal())
    least = np.linalg.eigvalsh(M / root / root[:, None])[0]
    assert least > (1e-13 if fit is ldmlt.fit else -1e-13)
    assert nn_error(X[:1000], y[:1000], M) < 0.1


def test_a_callers_own_regularizer_keeps_smml_near_its_init():
    def stiff(w):
        return 1e9 * np.sum((w - 1) ** 2), 2e9 * (w - 1)

    assert np.linalg.cond(smml.fit(*ledger(5000), init=np.eye(6), regularizer=stiff)) < 1.1


def test_a_short_smml_fit_still_reaches_the_callers_problem():
    M = smml.fit(*ledger(5000), regularizer="trace", gamma=10, max_iter=20)
    assert len(smml.components(M)) < 6


def test_a_low_rank_does_not_lengthen_a_fit_to_wide_rows():
    X, y = hidden_classes(2000, 200)
    cycles = []
    ldmlt.fit_compressed(X, y, rank=2, callback=cycles.append)
    assert len(cycles) == 4
