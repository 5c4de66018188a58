"""What the defaults learn from given triplets and pairs, however those were made."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import fractional_matrix_power, null_space, sqrtm
from scipy.spatial.distance import cdist
from scipy.stats import multivariate_normal

import ldmlt
import smml
from conftest import (
    as_pairs,
    class_triplets,
    embedded,
    hidden_classes,
    matching_pairs,
    missed_precision,
    nn_error,
    orthonormal,
    shape_of,
)


def from_pairs(X, triplets, **options):
    return smml.fit_pairs(X, *as_pairs(triplets), **options)


both = pytest.mark.parametrize("fit", [ldmlt.fit_triplets, from_pairs], ids=["ldmlt", "smml"])


def met(X, triplets, M=None):
    anchors, similar, dissimilar = embedded(X, M)[triplets.T]
    return np.mean(np.sum((anchors - similar) ** 2 - (anchors - dissimilar) ** 2, axis=1) < 0)


# ---- The start


def naive_shrunk(P, share):
    scatter = P.T @ P / len(P)
    return (1 - share) * scatter + share * np.trace(scatter) / len(scatter) * np.eye(len(scatter))


def naive_likelihood(P, share):
    """Fit without each row in turn. The mean variance is that of all rows."""
    target = naive_shrunk(P, 1)
    total = 0
    for row in range(len(P)):
        others = (1 - share) * naive_shrunk(np.delete(P, row, axis=0), 0) + share * target
        total += multivariate_normal(cov=others).logpdf(P[row])
    return total


@pytest.mark.parametrize("m", [4, 12, 100])
def test_the_start_is_the_closed_form_of_the_manual(m, rng):
    X = rng.normal(size=(200, 6)) * [1, 1, 1, 2, 2, 3]
    X[100:] = X[:100] + rng.normal(size=(100, 6)) * [0.1, 0.3, 1, 1, 5, 5]
    triplets = np.c_[0:m, 100 : 100 + m, 100 + m - 1 : 99 : -1]
    P = X[:m] - X[100 : 100 + m]
    Sp = naive_shrunk(P, max(np.geomspace(1e-4, 1, 13), key=lambda s: naive_likelihood(P, s)))
    root = sqrtm(Sp)
    excess = np.linalg.inv(Sp) - np.linalg.inv(2 * np.cov(X.T, bias=True))
    values, axes = np.linalg.eigh(root @ excess @ root)
    positive = np.linalg.solve(root, axes * np.sqrt(values.clip(0)))
    expected = np.eye(6) + positive @ positive.T * np.trace(Sp) / 6 / 0.05
    got = ldmlt.fit_triplets(X, triplets, alpha=1e-9, standardize=False)
    assert_allclose(shape_of(got), shape_of(fractional_matrix_power(expected, 60 / 66)), atol=1e-6)


def crabs(n, rng):
    """Four kinds of animal. Size rules all five columns, and only their shape tells the kind."""
    y = np.arange(n) % 4
    shapes = 0.12 * np.c_[y % 2, -(y % 2), y // 2, -(y // 2), 0 * y]
    return rng.normal(size=(n, 1)) + shapes + 0.02 * rng.normal(size=(n, 5)), y


@both
@pytest.mark.parametrize("standardize", [True, False])
def test_thirty_judgements_turn_the_axes(fit, standardize, rng):
    X, y = crabs(300, rng)
    M = fit(X, class_triplets(y, 30, rng), standardize=standardize)
    assert missed_precision(X, y, M) < 0.3 * missed_precision(X, y)


def test_similar_pairs_alone_teach_as_much(rng):
    X, y = crabs(300, rng)
    M = smml.fit_pairs(X, class_triplets(y, 100, rng)[:, :2], np.ones(100))
    assert missed_precision(X, y, M) < 0.2 * missed_precision(X, y)


@both
def test_init_replaces_the_start(fit, rng):
    X, y = crabs(300, rng)
    M = fit(X, class_triplets(y, 30, rng), init=np.eye(5))
    assert missed_precision(X, y, M) > 0.7 * missed_precision(X, y)


@both
def test_a_field_in_which_matches_agree_exactly_counts_for_much(fit, rng):
    records = np.c_[rng.integers(1940, 2005, 700), rng.normal(size=(700, 6))]
    twins = records + np.r_[0, [0.8] * 6] * rng.normal(size=records.shape)
    rows = np.arange(300)
    M = fit(np.r_[records, twins], np.c_[rows, rows + 700, np.roll(rows, 1) + 700])
    found = ldmlt.distances(records[300:], twins[300:], M).argmin(axis=1)
    assert np.mean(found == np.arange(400)) > 0.55


@both
def test_the_pairs_weigh_a_few_real_columns_among_many(fit, rng):
    y = np.arange(1500) % 2
    X = rng.normal(size=(1500, 300))
    X[:, :3] += 2.5 * y[:, None]
    X /= X.std(axis=0)
    triplets = class_triplets(y, 400, rng)
    gentle = {"alpha": 1e-9} if fit is ldmlt.fit_triplets else {}
    weighed, plain = (fit(X, triplets, standardize=s, **gentle).diagonal() for s in (True, False))
    assert weighed[:3].mean() / np.median(weighed) > 1.4 * plain[:3].mean() / np.median(plain)


@both
def test_many_judgements_on_a_few_rows_are_not_taken_for_many_rows(fit, rng):
    """Thirty rows in 28 columns have a direction in which classmates happen to agree."""
    errors = []
    for _ in range(5):
        y = np.arange(600) % 2
        X = rng.normal(size=(600, 28)) + 0.7 * y[:, None]
        M = fit(X[:30], class_triplets(y[:30], 600, rng))
        errors.append([nn_error(X[30:], y[30:], M), nn_error(X[30:], y[30:])])
    learned, unlearned = np.mean(errors, axis=0)
    assert learned < unlearned + 0.04


@both
def test_constant_columns_do_not_pass_for_columns_in_which_matches_agree(fit, rng):
    X, y = hidden_classes(n=200, d=20)
    triplets = class_triplets(y, 40, rng)
    plain, padded = (fit(A, triplets)[:20, :20] for A in (X, np.c_[X, np.zeros((200, 30))]))
    assert np.linalg.cond(padded) < 1.5 * np.linalg.cond(plain)


@both
@pytest.mark.parametrize(("n", "d"), [(30, 50), (600, 450)])
def test_wide_rows_keep_their_distance_outside_the_leading_directions(fit, n, d, rng):
    y = np.arange(n) % 3
    X = rng.normal(size=(n, d)) + y[:, None] * rng.normal(size=d) * 2.5 / np.sqrt(d)
    M = fit(X, class_triplets(y, 2000, rng), standardize=False)
    assert null_space(M - np.eye(d), 1e-6).shape[1] >= d - min(n - 1, 384)
    assert missed_precision(X, y, M) < 0.7 * missed_precision(X, y)


# ---- How far to go


def odd_ones_out(E, count, rng):
    """Of three rows, the nearest two are similar. The judge's eye is a little noisy."""
    shown = np.array([rng.choice(len(E), 3, replace=False) for _ in range(count)])
    gaps = np.linalg.norm(E[np.roll(shown, 1, axis=1)] - E[np.roll(shown, 2, axis=1)], axis=2)
    odd = np.argmin(gaps + 0.3 * rng.normal(size=gaps.shape), axis=1)
    return np.take_along_axis(shown, (odd[:, None] + [1, 2, 0]) % 3, axis=1)


@both
def test_many_answers_on_few_rows_are_used_to_the_full(fit, rng):
    X, truth = rng.normal(size=(800, 50)), orthonormal(50, 6, rng)
    answers = odd_ones_out(X[:400] @ truth, 4000, rng)
    M = fit(X[:400], np.r_[answers, answers[:, [1, 0, 2]]])
    new = odd_ones_out(X[400:] @ truth, 4000, rng)
    assert met(X[400:], new, M) > met(X[400:], new, truth @ truth.T) - 0.07


def waves(n, rng):
    """Three overlapping classes in 2 strong directions, and 18 faint ones that mean nothing."""
    y = np.arange(n) % 3
    X = rng.normal(size=(n, 20)) * np.repeat([1, 0.3], [2, 18])
    X[:, :2] += 2.2 * np.eye(3, 2)[y]
    return X @ orthonormal(20, 20, rng), y


def test_steps_that_only_fit_noise_are_not_taken(rng):
    X, _ = waves(600, rng)
    steps = []
    for _ in range(9):
        seen = []
        ldmlt.fit_triplets(X, rng.integers(600, size=(1000, 3)), callback=seen.append)
        steps.append(len(seen))
    assert np.median(steps) == 1


def test_a_log_of_clicks_teaches_although_its_similar_rows_are_near_already(rng):
    y = np.arange(1000) % 2
    X = rng.normal(size=(1000, 30))
    X[:, 0] = 2 * y + 0.4 * X[:, 0]
    X = X @ orthonormal(30, 30, rng)
    clicks = []
    for i, shown in enumerate(cdist(X, X).argsort()[:, 1:11]):
        right, wrong = shown[y[shown] == y[i]], shown[y[shown] != y[i]]
        if len(right) and len(wrong):
            clicks += [(i, rng.choice(right), rng.choice(wrong)) for _ in range(3)]
    assert nn_error(X, y, ldmlt.fit_triplets(X, clicks)) < nn_error(X, y) / 3


def test_triplets_that_hold_a_code_do_not_slow_the_others(rng):
    X, y = hidden_classes(n=600)
    coded, triplets = np.where(rng.random(X.shape) < 0.01, -9999, X), class_triplets(y, 1500, rng)
    M = ldmlt.fit_triplets(coded, triplets, max_iter=3, init=np.eye(8))
    assert nn_error(X, y, M) < nn_error(X, y) / 2


# ---- Mined triplets


def mined(kind, X, y, rng):
    if kind == "the paper's":
        return ldmlt.select_triplets(X, y)
    triplets = class_triplets(y, 3000, rng)
    anchors, similar, _ = triplets.T
    D = cdist(X[anchors], X)
    strangers = np.where(y[anchors, None] == y, np.inf, D)
    if kind == "semi-hard":  # the nearest stranger beyond the similar row
        strangers[D[np.arange(3000), similar, None] > D] = 1e9
    step = 2 if kind == "half" else 1
    triplets[::step, 2] = strangers.argmin(axis=1)[::step]
    return triplets


@both
@pytest.mark.parametrize("kind", ["nearest strangers", "half", "semi-hard", "the paper's"])
def test_mined_triplets_do_no_harm(fit, kind, rng):
    X, y = waves(4000, rng)
    M = fit(X[:1000], mined(kind, X[:1000], y[:1000], rng))
    assert nn_error(X[1000:], y[1000:], M) < nn_error(X[1000:], y[1000:]) + 0.04


@both
@pytest.mark.parametrize("kind", ["nearest strangers", "the paper's"])
def test_triplets_that_were_mined_under_init_do_no_harm(fit, kind, rng):
    X, y = waves(4000, rng)
    stretch = orthonormal(20, 20, rng) * np.geomspace(1, 30, 20) @ orthonormal(20, 20, rng)
    skewed = X @ np.linalg.inv(stretch)
    M = fit(skewed[:1000], mined(kind, X[:1000], y[:1000], rng), init=stretch @ stretch.T)
    assert nn_error(skewed[1000:], y[1000:], M) < nn_error(X[1000:], y[1000:]) + 0.04


def test_the_online_solver_bears_pairs_that_earn_no_trust(rng):
    X, y = waves(4000, rng)
    M = from_pairs(X[:1000], ldmlt.select_triplets(X[:1000], y[:1000]), solver="online")
    assert nn_error(X[1000:], y[1000:], M) < nn_error(X[1000:], y[1000:]) + 0.04


@both
def test_mined_negatives_still_teach(fit, rng):
    X, y = hidden_classes(n=900)
    assert nn_error(X, y, fit(X, mined("nearest strangers", X, y, rng))) < nn_error(X, y) / 3


@both
def test_a_gap_between_queries_and_documents_does_not_pass_for_mining(fit, rng):
    X, _, missed = matching_pairs(400, np.repeat([0.3, 3], 10), rng)
    X = np.c_[X, np.repeat([0, 20], 400)]
    rows = np.arange(400)
    look_alikes = np.argmin(cdist(X[400:], X[:400]) + 1e9 * np.eye(400), axis=1)
    M = fit(X, np.c_[rows + 400, rows, look_alikes], standardize=False)
    assert missed(M[:20, :20]) < 0.3 * missed(np.eye(20))


@both
def test_triplets_that_all_start_far_from_met_are_learned(fit, rng):
    anchors = 10 * rng.normal(size=(500, 4))
    p, q = 0.05 * rng.normal(size=(2, 500, 4))
    p[:, 0] += rng.choice([-5, 5], 500)
    q[:, 1] += rng.choice([-1, 1], 500)
    X, triplets = np.r_[anchors, anchors + p, anchors + q], np.arange(1500).reshape(3, -1).T
    assert met(X, triplets, fit(X, triplets)) > 0.95


def test_mined_negatives_get_at_most_one_step_and_random_ones_more(rng):
    X, y = hidden_classes(n=900, d=30)
    steps = []
    for triplets in (mined("nearest strangers", X, y, rng), class_triplets(y, 3000, rng)):
        seen = []
        ldmlt.fit_triplets(X, triplets, init=np.eye(30), callback=seen.append)
        steps.append(len(seen))
    assert steps[0] <= 1 < steps[1]
