"""The friendly functions, each called as ``fit(X, y)``, so that one test can serve them all."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ldmlt
import smml


def judgements(y, m=1500):
    """Make triplets from labels."""
    y = np.asarray(y)
    i, j, k = np.random.default_rng(0).integers(len(y), size=(3, 8 * m))
    return np.column_stack([i, j, k])[(y[i] == y[j]) & (y[i] != y[k])][:m]


def from_triplets(X, y, **options):
    return ldmlt.fit_triplets(X, judgements(y), **options)


def from_pairs(X, y, **options):
    triplets = judgements(y, 500)
    pairs = np.vstack([triplets[:, :2], triplets[:, ::2]])
    return smml.fit_pairs(X, pairs, np.arange(len(pairs)) < len(triplets), **options)


def from_stream(X, y, **options):
    return ldmlt.fit_stream([(X, y)] * 6, **{"strength": 1, **options})  # copies blind a check


def ranking(X, y, **options):
    return ldmlt.fit(X, y, **{"strategy": "ranking", **options})


def ldmlt_paper(X, y, **options):
    return ldmlt.fit(X, y, **ldmlt.PAPER, **options)


def smml_paper(X, y, **options):
    return smml.fit(X, y, **smml.PAPER, **options)


def name_of(function):
    return f"{function.__module__}.{function.__name__}".removeprefix("fits.")


def each(name, functions):
    return pytest.mark.parametrize(name, functions, ids=name_of)


LABELLED = [ldmlt.fit, smml.fit, ldmlt.fit_compressed, from_stream, ranking]
FRIENDLY = [*LABELLED, ldmlt.fit_regression, from_triplets, from_pairs]
labelled, friendly = each("fit", LABELLED), each("fit", FRIENDLY)
every_setting = each("fit", [*FRIENDLY, ldmlt_paper, smml_paper])
from_labels = each("fit", [ldmlt.fit, smml.fit])
both = pytest.mark.parametrize("module", [ldmlt, smml], ids=["ldmlt", "smml"])


def works(fit, X, y, **options):
    """Fit, and check the result's form and that the caller's arrays are as they were."""
    before = X.copy(), y.copy()
    M = np.asarray(fit(X, y, **options))
    assert M.shape == (X.shape[1],) * 2 and M.dtype == np.float64 and np.isfinite(M).all()
    assert_array_equal(M, M.T)
    root = np.sqrt(M.diagonal()) + 1e-150
    assert np.linalg.eigvalsh(M / root / root[:, None])[0] > -1e-9
    assert_array_equal(X, before[0])
    assert_array_equal(y, before[1])
    return M
