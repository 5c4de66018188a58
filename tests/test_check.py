"""LDMLT's check on held-out rows, and `strength`."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import fractional_matrix_power, sqrtm

import ldmlt
from conftest import (
    check_of,
    chunked,
    clumped_classes,
    hidden_classes,
    matching_pairs,
    nn_error,
    orthonormal,
    random_metric,
    shape_of,
    vote_error,
    wrong_labels,
)

# ---- The check, and strength


@pytest.mark.parametrize("options", [{}, {"standardize": False}, ldmlt.PAPER, "init", "wide"])
def test_strength_is_a_power_relative_to_the_start(options, rng):
    X, y = hidden_classes(*((30, 50) if options == "wide" else (200, 8)))
    X[:, 1] += 2 * y  # so that whitening has nothing to gain
    X *= np.linspace(1, 3, X.shape[1])
    start = np.diag(1 / X.var(axis=0))
    if options == "init":
        options = {"init": (start := random_metric(8, rng, 0.5, 2))}
    elif options in ("wide", {"standardize": False}):
        options, start = {"standardize": False}, np.eye(X.shape[1])
    root = sqrtm(start)
    learned = np.linalg.solve(root, np.linalg.solve(root, ldmlt.fit(X, y, strength=1, **options)).T)
    for t in (0, 0.4, 2):
        expected = root @ fractional_matrix_power(learned, t).real @ root
        got = ldmlt.fit(X, y, strength=t, **options)
        assert_allclose(shape_of(got), shape_of(expected), atol=1e-8)


@pytest.mark.parametrize("shape", [(120, 5), (44, 60)])
def test_any_strength_leaves_a_valid_metric(shape):
    X, y = hidden_classes(*shape)
    for strength in (5, 100, 1e300):
        assert np.isfinite(ldmlt.transform(X, ldmlt.fit(X, y, strength=strength))).all()


def test_on_wide_rows_strength_covers_the_columns_weights_too(rng):
    y = np.arange(80) % 2
    X = rng.normal(size=(80, 120)) + 3 * y[:, None] * (np.arange(120) < 3)
    none, half, full = (
        ldmlt.fit(X, y, strength=t, standardize=True) * X.var(axis=0) for t in (0, 0.5, 1)
    )
    assert_allclose(none, np.eye(120), atol=1e-9)
    assert 1.5 < half[0, 0] < full[0, 0] / 1.5


def from_one_chunk(X, y, **options):
    return ldmlt.fit_stream([(X, y)], **options)


CHECKED = [ldmlt.fit, ldmlt.fit_regression, ldmlt.fit_compressed, from_one_chunk]


@pytest.mark.parametrize("fit", CHECKED)
def test_a_strength_skips_the_check_and_may_not_be_negative(fit, capsys):
    X, y = hidden_classes()
    fit = partial(fit, standardize=False)
    assert_allclose(np.asarray(fit(X, y, strength=0)), np.eye(8), atol=1e-9)
    fit(X, y, strength=0.5, verbose=True)
    assert "held-out" not in capsys.readouterr().err
    _, loss, unlearned, _ = check_of(fit, X, y, capsys)
    assert loss < unlearned / 2
    for bad in (-0.1, np.nan, "1"):
        with pytest.raises(ValueError, match="strength"):
            fit(X, y, strength=bad)


@pytest.mark.parametrize(("n", "scored"), [(40, 40), (240, 240), (1100, 550), (3000, 288)])
def test_the_check_scores_every_row_of_small_data_and_one_fold_of_more(n, scored, capsys):
    assert check_of(ldmlt.fit, *hidden_classes(n), capsys)[3] == pytest.approx(scored, rel=0.2)


def test_the_check_makes_no_more_cycles_than_max_iter(capsys):
    losses = [
        check_of(ldmlt.fit, *hidden_classes(), capsys, standardize=False, max_iter=count)[1]
        for count in (1, 4)
    ]
    assert losses[0] > 1.5 * losses[1]


@pytest.mark.parametrize(
    ("fit", "n", "d"),
    [
        (ldmlt.fit, 300, 60),
        (ldmlt.fit, 1100, 250),
        (partial(ldmlt.fit_compressed, rank=60), 300, 60),
        (lambda X, y, **options: ldmlt.fit_stream(chunked(X, y, 60), **options), 300, 60),
    ],
    ids=["four folds", "two folds", "compressed", "stream"],
)
def test_the_check_spares_wrong_labels_most_of_the_harm(fit, n, d, rng):
    """The classes lie in 5 strong directions; the faint ones can only fit the wrong labels."""
    errors = []
    for _ in range(4):
        y = np.arange(n + 1000) % 10
        X = rng.normal(size=(len(y), d)) * np.where(np.arange(d) < 5, 1, 0.3)
        X[:, :5] += 3 * np.r_[np.eye(5), -np.eye(5)][y]
        X = X @ orthonormal(d, d, rng)
        spoiled = np.where(rng.random(n) < 0.4, rng.integers(10, size=n), y[:n])
        metrics = [fit(X[:n], spoiled, strength=t) for t in (0, None, 1)]
        errors.append([vote_error(X[:n], spoiled, X[n:], y[n:], M) for M in metrics])
    none, checked, full = np.mean(errors, axis=0)
    assert checked - none < 0.6 * (full - none)


def test_the_check_finds_columns_that_tell_only_together(capsys, rng):
    """The class is the product of three signs, among 97 columns of noise."""
    for _ in range(3):
        signs = rng.choice([-1, 1], size=(2000, 3))
        X = rng.normal(size=(2000, 100))
        X[:, :3] = signs + 0.25 * X[:, :3]
        _, loss, unlearned, _ = check_of(ldmlt.fit, X, signs.prod(axis=1), capsys, max_iter=1)
        assert loss < unlearned / 3


@pytest.mark.parametrize("fit", CHECKED)
def test_the_check_goes_beyond_1_where_the_cycles_stop_short(fit, rng):
    """One faint direction parts the classes, and small steps do not stretch it enough."""
    y = np.arange(3000) % 3
    X = rng.normal(size=(3000, 12))
    X[:, 1] = X[:, 0] + 0.3 * y + 0.03 * X[:, 1]
    metrics = (fit(X[:294], y[:294], alpha=0.15, strength=t, standardize=False) for t in (None, 1))
    checked, full = (nn_error(X, y, M) for M in metrics)
    assert checked < 0.85 * full


@pytest.mark.parametrize("n", [150, 600])
def test_matching_pairs_come_to_no_harm_where_the_start_is_right(n, rng):
    X, y, missed = matching_pairs(n, np.full(100, 2.0), rng)
    none, checked, full = (missed(ldmlt.fit(X, y, strength=t)) for t in (0, None, 1))
    assert checked - none < 0.2 * (full - none)


@pytest.mark.parametrize("init", [None, np.eye(20)], ids=["cold", "warm"])
@pytest.mark.parametrize("sides", [False, True], ids=["plain", "two groups"])
def test_matching_pairs_keep_a_real_gain(sides, init, rng):
    X, y, missed = matching_pairs(300, np.repeat([0.3, 3], 10), rng)
    groups = np.arange(600) < 300 if sides else None
    assert missed(ldmlt.fit(X, y, groups=groups, init=init)) < 0.2 * missed(np.eye(20))


def test_three_examples_a_class_keep_their_gain(rng):
    """What is learned serves only these classes, so holding out whole ones would hide it."""
    y = np.arange(1120) % 40
    X = rng.normal(size=(40, 200))[y] + 1.8 * rng.normal(size=(1120, 200))
    errors = []
    for strength in (0, None):
        M = ldmlt.fit(X[:120], y[:120], strength=strength)
        errors.append(np.mean(y[ldmlt.distances(X[120:], X[:120], M).argmin(axis=1)] != y[120:]))
    assert errors[1] < 0.65 * errors[0]


def test_when_learning_does_not_help_the_start_comes_back_with_one_warning(rng):
    X, y = hidden_classes()
    X[:, 1] += y  # so that the start leaves nothing to gain
    best, seen = ldmlt.fit(X, y, strength=2), []
    with pytest.warns(UserWarning, match="did not help") as caught:
        M = ldmlt.fit(X, y, init=best, callback=seen.append)
    assert [warning.filename for warning in caught] == [__file__]
    assert_allclose(shape_of(M), shape_of(best), atol=1e-7)
    assert_array_equal(seen[-1].metric, M)


def test_chained_warm_starts_do_not_drift(rng):
    X, y, error = wrong_labels(200, rng)
    M = first = ldmlt.fit(X, y)
    for seed in range(1, 12):
        M = ldmlt.fit(X, y, init=M, random_state=seed)
    assert error(M) < error(first) + 0.01


@pytest.mark.parametrize("size", [30, 60])
def test_a_chain_of_small_warm_starts_does_not_drift(size, rng):
    y = np.arange(40 * size) % 20
    X = rng.normal(size=(20, 16))[y] + 0.6 * rng.normal(size=(len(y), 16))
    M = None
    for rows in rng.permutation(len(y)).reshape(40, size):
        M = ldmlt.fit(X[rows], y[rows], init=M)
    assert nn_error(X, y, M) < nn_error(X, y) + 0.05


@pytest.mark.parametrize("fit", CHECKED)
def test_with_too_little_to_hold_out_a_part_of_the_metric_is_kept(fit, capsys):
    X, y = hidden_classes(n=36)
    M = fit(X, y, standardize=False, verbose=True)
    assert "too few rows to hold out" in capsys.readouterr().err
    assert_array_equal(np.asarray(M), np.asarray(fit(X, y, standardize=False, strength=0.4)))


@pytest.mark.parametrize(
    "sizes",
    [[1000] * 3 + [10] * 13, [1440] * 2 + [20] * 6, [2964, 12, 12, 12]],
    ids=["three", "two", "one"],
)
def test_very_unequal_groups_are_checked_on_any_seed(sizes, capsys):
    groups = np.repeat(np.arange(len(sizes)), sizes)
    X, y = hidden_classes(n=len(groups))
    for seed in range(4):
        _, loss, unlearned, _ = check_of(ldmlt.fit, X, y, capsys, groups=groups, random_state=seed)
        assert loss < 0.7 * unlearned


def test_a_warm_start_too_small_to_check_counts_by_its_rows():
    X, y = hidden_classes(n=36)
    M = ldmlt.fit(X, y, init=np.eye(8))
    assert_allclose(M, ldmlt.fit(X, y, init=np.eye(8), strength=36 / 1152), atol=1e-6)


def test_the_loss_is_the_squared_share_of_wrong_neighbours(capsys, rng):
    """Each of nine is wrong by the toss of a coin."""
    _, _, unlearned, _ = check_of(ldmlt.fit, rng.normal(size=(480, 5)), np.arange(480) % 2, capsys)
    assert unlearned == pytest.approx(1 / 4 + 1 / 4 / 9, abs=0.06)


def test_noise_seldom_moves_a_warm_start(capsys, rng):
    y, start = np.arange(60) % 2, np.eye(5)
    tables = rng.normal(size=(100, 60, 5))
    strengths = [check_of(ldmlt.fit, X, y, capsys, init=start)[0] for X in tables]
    assert np.count_nonzero(strengths) < 22


def test_a_slight_loss_on_held_out_rows_does_not_undo_learning(capsys, rng):
    y = np.arange(80) % 2
    checks = [check_of(ldmlt.fit, X, y, capsys) for X in rng.normal(size=(100, 80, 5))]
    assert any(loss > unlearned for _, loss, unlearned, _ in checks)


# ---- strategy="ranking"


def test_the_check_judges_ranking_by_the_whole_class(capsys, rng):
    y = np.arange(800) % 4
    X = clumped_classes(y, rng)
    nearest, ranking = (
        check_of(ldmlt.fit, X, y, capsys, strategy=name, standardize=False)[2]
        for name in ("nearest", "ranking")
    )
    assert nearest < 0.05 and ranking > 0.2  # with no learning, only the clumps are right
