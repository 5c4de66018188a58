"""What LDMLT learns from label sets and from a regression target."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

import ldmlt
from conftest import (
    check_of,
    hidden_classes,
    nearest_rows,
    orthonormal,
)

# ---- Label sets


def tagged(n, labels, rng, share=0.3):
    """Each label moves a row in the first 4 columns; the other 12 are noise, mixed into all."""
    Y = rng.random((n, labels)) < share
    X = rng.normal(size=(n, 16)) * np.repeat([0.2, 2], [4, 12])
    X[:, :4] += Y @ rng.normal(size=(labels, 4))
    return X @ orthonormal(16, 16, rng), Y


def labels_shared(X, Y, M=None):
    return np.sum(Y & Y[nearest_rows(X, M)]) / Y.sum()


@pytest.mark.parametrize("fit", [ldmlt.fit, ldmlt.fit_compressed])
@pytest.mark.parametrize(("n", "labels", "share"), [(600, 6, 0.3), (3000, 300, 0.004)])
def test_rows_that_share_labels_come_out_near(fit, n, labels, share, rng):
    X, Y = tagged(n, labels, rng, share)
    assert not Y.any(axis=1).all()  # some rows have no label
    M = fit(X, np.c_[Y, np.ones(n), np.zeros(n)])
    assert labels_shared(X, Y, M) > 1.5 * labels_shared(X, Y)


@pytest.mark.parametrize("strategy", ["nearest", "ranking"])
def test_none_of_many_common_labels_is_given_up(strategy, rng):
    X = rng.normal(size=(3000, 30))
    Y = X[:, :12] > 0
    weights = ldmlt.fit(X, Y, strategy=strategy).diagonal()
    assert weights[:12].min() > 1.5 * weights[12:].max()


@pytest.mark.parametrize("strategy", ["nearest", "ranking"])
def test_a_single_cycle_learns_every_label(strategy, rng):
    X = rng.normal(size=(3000, 16))
    options = {"strategy": strategy, "max_iter": 1, "strength": 1, "standardize": False}
    weights = ldmlt.fit(X, X[:, :8] > 0, **options).diagonal()
    assert weights[:8].mean() > 1.2 * weights[8:].mean()
    assert weights[:8].min() > (weights[8:].max() if strategy == "nearest" else weights[8:].min())


def test_the_check_judges_label_sets_on_all_labels(capsys, rng):
    X = rng.normal(size=(600, 20))
    Y = np.c_[X[:, :2] > 0.5, rng.random((600, 6)) < 0.3]
    checks = np.array([check_of(ldmlt.fit, X, Y, capsys, random_state=seed) for seed in range(5)])
    assert checks[:, 0].min() > 0 and np.median(checks[:, 0]) >= 0.7
    assert np.ptp(checks[:, 2]) < 0.3 * checks[:, 2].mean()  # about one loss, whatever the seed


def test_each_cycle_combines_the_labels_anew(rng):
    X = rng.normal(size=(200, 6))
    Y = np.c_[X[:, :3] > 0, rng.random((200, 3)) < 0.5]
    seen = []
    ldmlt.fit(X, Y, alpha=1e-12, strength=1, max_iter=20, callback=seen.append)  # M stays put
    assert np.std([progress.updates for progress in seen]) > 50


def test_label_sets_with_groups_are_refused_only_if_no_label_lies_in_two(rng):
    X, groups = rng.normal(size=(100, 4)), np.arange(100) % 4
    shared = np.array([[1, 0, 1], [1, 1, 0], [0, 1, 1], [0, 0, 1]])[groups]
    for seed in range(20):
        M = ldmlt.fit(X, shared, groups=groups, strength=1, random_state=seed)
        assert np.isfinite(M).all()
    with pytest.raises(ValueError, match="no class lies in two groups"):
        ldmlt.fit(X, np.eye(4)[groups], groups=groups)


def test_label_sets_may_come_in_any_container(rng):
    pd = pytest.importorskip("pandas")
    X, Y = tagged(200, 8, rng)
    M, table = ldmlt.fit(X, Y), pd.DataFrame(Y)
    for same in (1.0 * Y, Y.tolist(), table, table.astype({0: int}), sparse.coo_matrix(Y)):
        assert_array_equal(ldmlt.fit(X, same), M)


def test_one_hot_labels_and_a_single_column_are_classes():
    X, y = hidden_classes()
    M = ldmlt.fit(X, y, strength=1)
    for same in (np.eye(3)[y], y[:, None], sparse.csr_array(y[:, None])):
        assert_array_equal(ldmlt.fit(X, same, strength=1), M)


def test_bad_label_sets(rng):
    X, Y = tagged(30, 3, rng)
    for y, message in (
        (2 * Y - 1, "0 and 1"),
        (Y * 0.5, "0 and 1"),
        (Y[1:], "30 rows"),
        (np.where(Y, np.nan, 0), "is nan"),
        (np.ones((30, 3)), "but not all"),
        ([["rock"], ["pop", "jazz"]] * 15, "y.*(0 and 1|the text 'rock')"),
        ([["rock", "pop"], ["pop", "jazz"]] * 15, "y.*(0 and 1|the text 'rock')"),
        ([{"rock"}, {"pop", "jazz"}] * 15, "y.*(0 and 1|the text 'rock')"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            ldmlt.fit(X, y)
    with pytest.raises(ValueError, match="label sets"):
        ldmlt.fit(X, Y, **ldmlt.PAPER)


# ---- Regression


def hidden_target(n=600):
    X = np.random.default_rng(3).normal(size=(n, 10))
    return X, X[:, 0] - X[:, 1] + 0.5 * X[:, 2] ** 2


def neighbours_gap(X, target, M=None):
    return np.mean((target[nearest_rows(X, M)] - target) ** 2)


@pytest.mark.parametrize(
    "seen",
    [
        lambda t: t,
        lambda t: np.round(t).astype(int),
        lambda t: np.maximum(t, 2),
        lambda t: np.minimum(t, -1),
        lambda t: t > 0,
    ],
    ids=["plain", "whole numbers", "mostly the least", "mostly the most", "two values"],
)
def test_fit_regression_brings_near_targets_together(seen):
    X, target = hidden_target()
    M = ldmlt.fit_regression(X, seen(target))
    assert neighbours_gap(X, target, M) < 0.6 * neighbours_gap(X, target)


def test_regression_cuts_the_target_at_new_places_each_cycle():
    X, target = hidden_target()
    seen = []
    ldmlt.fit_regression(X, target, alpha=1e-12, strength=1, max_iter=20, callback=seen.append)
    assert np.std([progress.updates for progress in seen]) > 5  # M stays put, and all rows are used


def test_regression_takes_its_neighbours_from_other_groups(rng):
    """Within a subject the first column orders the target; only the second does across them."""
    subject, target = np.arange(1200) // 40, rng.normal(size=1200)
    X = np.c_[target + 5 * rng.normal(size=30)[subject], target + 0.5 * rng.normal(size=1200)]
    X = np.c_[X, 5 * rng.normal(size=(30, 4))[subject]]
    apart, mixed = (
        ldmlt.fit_regression(X, target, groups=g, strength=1).diagonal() for g in (subject, None)
    )
    assert apart[1] > 3 * apart[0] and mixed[1] < mixed[0]


def test_only_the_order_of_the_target_counts():
    X, target = hidden_target()
    assert_array_equal(ldmlt.fit_regression(X, np.exp(9 * target)), ldmlt.fit_regression(X, target))


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([2.5] * 4, r"y .*different.*2\.5"),
        ([1, 2, np.nan, 3], r"y\[2\]"),
        (["1.5", "2", "n/a", "3"], "'n/a'"),
        (np.ones((4, 2)), "1-D"),
    ],
)
def test_bad_targets(y, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ldmlt.fit_regression(np.eye(4), y)
