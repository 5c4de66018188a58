"""The problems that `smml.fit` and `smml.fit_pairs` pose, and what they learn."""

import re
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import null_space
from scipy.spatial.distance import cdist

import smml
from conftest import (
    REGULARIZERS,
    hidden_classes,
    nn_error,
    peak_bytes,
    random_metric,
    stop_after,
)

# A fit that gives up returns its start, which would pass many of these tests.
pytestmark = pytest.mark.filterwarnings("error:even after learning")


@pytest.mark.parametrize(
    "options",
    [
        {"rank": 1},
        {"rank": 3},
        {"loss": "hinge"},
        {"regularizer": "logdet"},
        {"regularizer": "trace"},
        {"solver": "online"},
    ],
)
def test_fit_learns_with_every_option(options):
    X, y = hidden_classes()
    M = smml.fit(X, y, **options)
    assert len(smml.components(M)) <= options.get("rank", 8)
    assert nn_error(X, y, M) < 0.6 * nn_error(X, y)


def naive_pick(X, y, groups, M):
    """Return the differences, signs and targets of one pick: a twin of `_nearest_pairs`."""
    found = []
    for i, x in enumerate(X):
        D = np.sum((X - x) @ M * (X - x), axis=1)
        order = np.argsort(D)
        order = order if groups is None else order[groups[order] != groups[i]]
        others = order[y[order] != y[i]][: smml._NEIGHBOURS]
        own = order[(y[order] == y[i]) & (D[order] > smml._NEAR_COPY * D[others].mean())]
        if len(own) < smml._NEIGHBOURS or D[own[0]] <= D[others[-1]]:
            found.append((i, *own[:2], *others[:2], (D[own[1]] + D[others[0]]) / 2))
    *rows, radius = np.transpose(found)
    unit = (radius + np.percentile(radius, 35)) / 2
    i, *partners = np.array(rows, int)
    Z = np.vstack([(X[i] - X[j]) / np.sqrt(unit)[:, None] for j in partners])
    s = np.repeat([1, 1, -1, -1], len(i))
    return Z, s, (1 - smml._GAP * s) * np.tile(radius / unit, 4)


@pytest.mark.parametrize("groups", [None, np.arange(120) // 30], ids=["plain", "groups"])
def test_each_round_adds_trusted_pairs_picked_under_the_metric_so_far(groups, rng):
    X, y = hidden_classes(n=120, d=5)  # too few rows for any cycle to move M0
    y[::11] = 3  # a scattered class, whose anchors are not to be trusted
    seen, picks, M = [], [], np.eye(5)
    smml.fit(X, y, groups=groups, gamma=50, standardize=False, callback=seen.append)
    for progress in seen:
        if len(picks) < smml._PICKS:
            picks.append(naive_pick(X, y, groups, M))
        (Z, s, b), M = map(np.concatenate, zip(*picks, strict=True)), progress.metric
        loss = np.mean(np.maximum(s * (np.sum(Z @ M * Z, axis=1) - b), 0) ** 2)
        expected = np.sum((M - np.eye(5)) ** 2) + 50 * 5 * loss
        assert progress.objective == pytest.approx(expected, rel=1e-4)
    assert len(picks[0][0]) < 4 * 120


@pytest.mark.parametrize("d", [4, 25])
def test_the_default_gamma_falls_with_the_columns_to_the_power_of_one_and_a_half(d):
    X, y = hidden_classes(n=90, d=d)
    assert_allclose(smml.fit(X, y), smml.fit(X, y, gamma=70_000 / d**1.5))


def test_a_low_rank_is_imposed_only_on_the_last_pick():
    X, y = hidden_classes(n=180)
    low, full = [], []
    smml.fit(X, y, rank=1, callback=low.append)
    smml.fit(X, y, callback=full.append)
    for one, other in zip(low[: smml._PICKS - 1], full, strict=False):
        assert one.objective == pytest.approx(other.objective, rel=0.01)
        assert len(smml.components(one.metric)) == 1


def test_with_no_tol_the_last_pick_gets_few_rounds_and_max_iter_no_warning():
    X, y = hidden_classes(n=180)
    rounds = []
    for options in ({}, {"max_iter": 3}, {"tol": 1e-6}):
        seen = []
        smml.fit(X, y, callback=seen.append, **options)
        rounds.append(len(seen))
    assert 7 <= rounds[0] <= 9 < rounds[2] and rounds[1] == 3


@pytest.mark.parametrize("regularizer", REGULARIZERS)
def test_with_fewer_rows_than_columns_the_rest_keeps_its_distance(regularizer, rng):
    y = np.arange(30) % 3
    X = rng.normal(size=(30, 70)) + y[:, None] * rng.normal(size=70) / 3
    M = smml.fit(X, y, standardize=False, regularizer=regularizer)
    assert null_space(M - np.eye(70), 1e-6).shape[1] >= 70 - 30
    assert nn_error(X, y, M) < nn_error(X, y) / 2
    assert len(smml.components(smml.fit(X, y, rank=2, regularizer=regularizer))) <= 2


def test_wide_rows_are_learned_in_384_directions(rng):
    y = np.arange(600) % 3
    X = rng.normal(size=(600, 450)) + y[:, None] * rng.normal(size=450) / 8
    M = smml.fit(X, y, standardize=False)
    assert null_space(M - np.eye(450), 1e-6).shape[1] >= 450 - 384
    assert nn_error(X, y, M) < nn_error(X, y) / 2


def test_a_metric_that_collapses_to_zero_gets_a_warning(rng):
    X, y = hidden_classes()
    options = {"regularizer": "trace", "gamma": 1e-3}
    for call in (
        lambda: smml.fit(X, y, **options),
        lambda: smml.fit(X, y, strategy="random", **options),
        lambda: smml.fit_pairs(X, *labelled_pairs(y, rng), **options),
    ):
        with pytest.warns(UserWarning, match="raise gamma") as caught:
            assert not call().any()
        assert [warning.filename for warning in caught] == [__file__]


def labelled_pairs(y, rng, m=600):
    pairs = rng.integers(len(y), size=(m, 2))
    return pairs, y[pairs[:, 0]] == y[pairs[:, 1]]


def test_default_pairs_learn_the_difference_of_two_correlated_columns(rng):
    X, y = hidden_classes()
    assert nn_error(X, y, smml.fit_pairs(X, *labelled_pairs(y, rng))) < nn_error(X, y) / 5


def test_the_online_solver_takes_given_pairs_with_its_own_regularizer(rng):
    X, y = hidden_classes()
    pairs = labelled_pairs(y, rng)
    M = smml.fit_pairs(X, *pairs, solver="online")
    assert_array_equal(M, smml.fit_pairs(X, *pairs, solver="online", regularizer="frobenius"))


def test_pair_labels_may_be_signs_bits_or_booleans(rng):
    X, y = hidden_classes()
    pairs, similar = labelled_pairs(y, rng)
    M = smml.fit_pairs(X, pairs, similar)
    for labels in (similar * 1, 2.0 * similar - 1, similar.tolist()):
        assert_array_equal(smml.fit_pairs(X, pairs, labels), M)
    with pytest.raises(ValueError, match=r"labels\[0\] is 2, but must be \+1"):
        smml.fit_pairs(X, pairs, np.full(600, 2))


@pytest.mark.parametrize("size", [1e-3, 1, 1e4])
def test_a_callers_targets_are_distances_under_the_result(size, rng):
    X, y = hidden_classes()
    pairs, similar = labelled_pairs(y, rng)
    M = smml.fit_pairs(X, pairs, similar, targets=(size, 4 * size), gamma=1e5)
    distances = np.sum(smml.transform(X[pairs[:, 0]] - X[pairs[:, 1]], M) ** 2, axis=1)
    assert np.mean(distances[similar] < 2 * size) > 0.85
    assert np.mean(distances[~similar] > 3 * size) > 0.85
    each = np.where(similar, size, 4 * size)
    assert_array_equal(smml.fit_pairs(X, pairs, similar, targets=each, gamma=1e5), M)


def test_a_callers_targets_hold_for_far_pairs_and_in_any_units(rng):
    X = 1e7 * rng.normal(size=(100, 2))
    X[0, 0] += 1e9
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        M = smml.fit_pairs(
            X, [[0, 5], [1, 6]], [1, 0], targets=(1, 2), standardize=False, gamma=1e4
        )
    assert (X[0] - X[5]) @ M @ (X[0] - X[5]) < 1e-6 * np.sum((X[0] - X[5]) ** 2)


def test_init_is_m0(rng):
    X, y = hidden_classes()
    pairs, similar = labelled_pairs(y, rng)
    M0 = random_metric(8, rng, 0.1, 9)
    M = smml.fit_pairs(X, pairs, similar, targets=(1e9, 0), init=M0, gamma=10)
    assert_allclose(M, M0, atol=1e-9)
    assert_allclose(smml.fit(X, y, gamma=1e-9, init=M0), M0, atol=1e-6)
    assert_allclose(smml.fit(X, y, gamma=1e-9, standardize=False), np.eye(8), atol=1e-6)


def test_an_explicit_gamma_weighs_the_loss_by_d_over_the_pairs(rng):
    X, y = hidden_classes()
    pairs, similar = labelled_pairs(y, rng)
    M = smml.fit_pairs(X, pairs, similar, gamma=30, init=np.eye(8), tol=1e-6)
    Z = X[pairs[:, 0]] - X[pairs[:, 1]]
    Z /= np.linalg.norm(Z, axis=1, keepdims=True) + 1e-100
    b = np.where(similar, 0.4, 1.4)
    U, w = smml.solve(
        Z / np.sqrt(b.mean()), similar, b / b.mean(), gamma=30 * 8 / 600, regularizer="logdet"
    )
    assert np.linalg.norm(M - U * w @ U.T) < 0.03 * np.linalg.norm(M)


def test_the_default_gamma_grows_with_the_pairs_of_both_kinds_up_to_a_limit(rng, capsys):
    X, y = hidden_classes()
    pairs, similar = labelled_pairs(y, rng, m=8000)
    warnings.simplefilter("ignore")  # the fewest pairs may teach too little

    def gamma(kept):
        smml.fit_pairs(X, pairs[kept], similar[kept], verbose=True)
        return float(re.search(r"gamma (\S+)", capsys.readouterr().err)[1])

    few, more, many, most = (gamma(slice(m)) for m in (100, 400, 4000, 8000))
    assert 8 * few < more < many == most
    assert gamma(similar) < many / 10


def test_few_pairs_for_each_column_are_not_fitted_perfectly(rng):
    y = np.arange(1200) // 4
    X = rng.normal(size=(1200, 100)) + 0.8 * rng.normal(size=(300, 100))[y]
    rows = np.arange(0, 1200, 2)
    matches, others = np.c_[rows, rows + 1], np.c_[rows, (rows + 4) % 1200]
    pairs, similar = np.r_[matches[:150], others[:150]], np.arange(300) < 150

    def out_of_order(M):
        E = smml.transform(X, M)
        P, Q = (
            np.linalg.norm(E[new[150:, 0]] - E[new[150:, 1]], axis=1) for new in (matches, others)
        )
        return np.mean(P[:, None] > Q)

    assert out_of_order(smml.fit_pairs(X, pairs, similar)) < 0.03
    assert out_of_order(smml.fit_pairs(X, pairs, similar, gamma=100)) > 0.06


def records(n, rng):
    """Records, their duplicates and a look-alike each. Four fields are sound, and 12 are not."""
    X = rng.normal(size=(n, 16))
    X = np.r_[X, X + rng.normal(size=X.shape) * np.repeat([0, 0.03, 1.5], [1, 3, 12])]
    D, rows = cdist(X[:n], X[n:]) + 1e9 * np.eye(n), np.arange(n)
    return X, np.c_[np.r_[rows, rows], np.r_[rows, D.argmin(axis=1)] + n], np.arange(2 * n) < n


@pytest.mark.parametrize("kind", ["both", "only similar", "targets"])
def test_pairs_set_the_starting_scale_so_duplicates_are_found(kind, rng):
    X, pairs, similar = records(200, rng)
    kept = similar | (kind != "only similar")
    targets = (1, 4) if kind == "targets" else None
    M = smml.fit_pairs(X, pairs[kept], similar[kept], targets=targets)
    new = smml.transform(records(2000, rng)[0], M)
    assert np.mean(cdist(new[:2000], new[2000:]).argmin(axis=1) != np.arange(2000)) < 0.1


@pytest.mark.parametrize("chosen", [slice(200, None), slice(199, 201)], ids=["dissimilar", "two"])
def test_thin_pairs_change_the_starting_scale_little(chosen, rng):
    X, pairs, similar = records(200, rng)
    weights = smml.fit_pairs(X, pairs[chosen], similar[chosen], gamma=0.01).diagonal() * X.var(0)
    assert 0 < weights.max() < 8 * weights.min()


@pytest.mark.parametrize("far", [30, 3000])
def test_a_small_class_that_lies_far_away_is_not_erased(far, rng):
    X, y = rng.normal(size=(1000, 6)), np.arange(1000) < 30
    X[y, 0] += far
    i, j, k = rng.integers([30, 30, 0], [1000, 1000, 30], size=(1000, 3)).T
    warnings.simplefilter("ignore")  # at 3000 the class passes for a code, and the start is kept
    M = smml.fit_pairs(X, np.c_[np.r_[i, i], np.r_[j, k]], np.arange(2000) < 1000)
    lengths = [np.sum((X[i] - X[other]) @ M * (X[i] - X[other]), axis=1) for other in (j, k)]
    assert lengths[1].min() > 3 * lengths[0].max()


def test_many_pairs_take_less_than_three_times_the_size_of_their_differences(rng):
    X, y = hidden_classes(n=1000, d=50)
    pairs, similar = labelled_pairs(y, rng, m=150_000)
    peak = peak_bytes(lambda: smml.fit_pairs(X, pairs, similar, callback=stop_after([])))
    assert peak < 3 * 150_000 * 50 * 8


@pytest.mark.parametrize("is_rare_similar", [True, False])
def test_a_rare_kind_is_kept_when_many_pairs_are_sampled(is_rare_similar, rng):
    """Each of 10 rare pairs differs in one column. The others meet their targets anyway."""
    X = np.r_[np.eye(10), np.zeros((1, 10)), rng.normal(size=(2000, 10))]
    pairs = np.r_[np.c_[0:10, [10] * 10], rng.integers(11, len(X), size=(300_000, 2))]
    similar = (np.arange(len(pairs)) < 10) == is_rare_similar
    targets = (0.25, 0) if is_rare_similar else (1e4, 4)
    M = smml.fit_pairs(X, pairs, similar, targets=targets, init=np.eye(10), gamma=1e12)
    assert np.all(M.diagonal() < 0.5 if is_rare_similar else M.diagonal() > 2)
