"""What the defaults learn from given triplets and pairs, however those were made."""

import re
import zlib
from string import ascii_lowercase

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.linalg import null_space
from scipy.spatial.distance import cdist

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

# A fit that gives up returns its start, which would pass many of these tests.
GIVES_UP = "even after learning"
pytestmark = pytest.mark.filterwarnings(f"error:{GIVES_UP}")


def from_pairs(X, triplets, **options):
    return smml.fit_pairs(X, *as_pairs(triplets), **options)


both = pytest.mark.parametrize("fit", [ldmlt.fit_triplets, from_pairs], ids=["ldmlt", "smml"])
INSIST = {ldmlt.fit_triplets: {"strength": 1}, from_pairs: {"gamma": 1}}


def met(X, triplets, M=None):
    anchors, similar, dissimilar = embedded(X, M)[triplets.T]
    return np.mean(np.sum((anchors - similar) ** 2 - (anchors - dissimilar) ** 2, axis=1) < 0)


# ---- The start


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
    M = fit(X, class_triplets(y, 30, rng), init=np.eye(5), **INSIST[fit])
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
    no_steps = {"gamma": 1e-6} if fit is from_pairs else {"alpha": 1e-6, "strength": 1}
    M = fit(X, class_triplets(y, 1000, rng), **no_steps)
    assert M.diagonal()[:3].mean() > 2 * np.median(M.diagonal())


@both
def test_the_more_columns_the_less_a_direction_is_stressed(fit, rng):
    stress = []
    for d in (10, 120):
        X, _, _ = matching_pairs(2000, np.r_[0.1, [0.5] * (d - 1)], rng)
        rows = np.arange(2000)
        no_steps = {"gamma": 1e-6} if fit is from_pairs else {"alpha": 1e-6}
        M = fit(X, np.c_[rows, rows + 2000, np.roll(rows, 1)], standardize=False, **no_steps)
        stress.append(M[0, 0] / np.median(M.diagonal()))
    assert 1 < stress[1] < stress[0] / 3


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
    tables = X, np.c_[X, np.zeros((200, 30))]
    options = {"gamma": 1e-6} if fit is from_pairs else INSIST[fit]
    plain, padded = (fit(A, triplets, standardize=False, **options)[:20, :20] for A in tables)
    assert np.linalg.cond(padded) < 1.5 * np.linalg.cond(plain)


@both
@pytest.mark.parametrize(("n", "d"), [(30, 50), (600, 450)])
def test_wide_rows_keep_their_distance_outside_the_leading_directions(fit, n, d, rng):
    y = np.arange(n) % 3
    X = rng.normal(size=(n, d)) + y[:, None] * rng.normal(size=d) * 2.5 / np.sqrt(d)
    M = fit(X, class_triplets(y, 2000, rng), standardize=False)
    assert null_space(M - np.eye(d), 1e-6).shape[1] >= d - min(n - 1, 384)
    assert missed_precision(X, y, M) < 0.8 * missed_precision(X, y)


def test_a_few_matches_do_not_give_a_heavy_tail_all_the_weight(rng):
    """Ten matches mostly miss the tail, so they seem to agree in its column."""
    shares = []
    for _ in range(10):
        X = rng.normal(size=(900, 10))
        X[:, 0] *= np.where(rng.random(900) < 0.05, 30, 1)
        X[:, 1:] = 0.5 * X[:, 1:] + rng.normal(size=(30, 9))[np.arange(900) % 30]
        pairs = np.r_[np.c_[0:10, 30:40], rng.integers(900, size=(290, 2))]
        weights = smml.fit_pairs(X, pairs, np.arange(300) < 10, gamma=1e-6).diagonal() * X.var(0)
        shares.append(weights[0] / np.median(weights))
    assert np.mean(shares) < 1.8


@pytest.mark.parametrize(("matches", "power"), [(3, 3 / 8), (45, 45 / 50)])
def test_the_closed_form_of_a_few_matches_is_raised_to_a_low_power(
    matches, power, monkeypatch, rng
):
    X, _, _ = matching_pairs(200, np.r_[0.01, 0.5], rng)
    pairs = np.c_[0:matches, 200 : 200 + matches]

    def stress():
        M = smml.fit_pairs(X, pairs, np.ones(matches), standardize=False, gamma=1e-9)
        return np.log(np.linalg.cond(M))

    tempered = stress()
    monkeypatch.setattr(smml, "_HALF_POWER_PAIRS", 0)
    assert tempered == pytest.approx(power * stress(), rel=0.01)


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
    assert met(X[400:], new, M) > met(X[400:], new, truth @ truth.T) - 0.1


def waves(n, rng):
    """Three overlapping classes in 2 strong directions, and 18 faint ones that mean nothing."""
    y = np.arange(n) % 3
    X = rng.normal(size=(n, 20)) * np.repeat([1, 0.3], [2, 18])
    X[:, :2] += 2.2 * np.eye(3, 2)[y]
    return X @ orthonormal(20, 20, rng), y


def test_the_steps_grow_as_the_root_of_the_similar_pairs_for_each_column(rng):
    X, y = round_classes(2000, rng)

    def steps(triplets):
        seen = []
        ldmlt.fit_triplets(X, triplets, callback=seen.append)
        return len(seen)

    assert [steps(class_triplets(y, m, rng)) for m in (200, 1100, 4300, 20_000)] == [1, 4, 8, 12]
    more_negatives = np.repeat(class_triplets(y, 200, rng), 20, axis=0)
    more_negatives[:, 2] = 5 * rng.integers(400, size=4000) + (y[more_negatives[:, 0]] + 1) % 5
    assert steps(more_negatives) == 1


def test_a_hundred_queries_that_are_nearly_all_met_are_not_fitted_step_after_step(rng):
    X, _, missed = matching_pairs(100, np.full(120, 2.0), rng)
    own = np.repeat(np.arange(100), 3)
    triplets = np.c_[own + 100, own, (own + rng.integers(1, 100, size=300)) % 100]
    default, long = (missed(ldmlt.fit_triplets(X, triplets, max_iter=k)) for k in (None, 12))
    assert default < long / 2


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


def test_the_online_solver_bears_mined_pairs(rng):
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


@both
def test_mined_triplets_that_join_into_no_classes_are_learned(fit, rng):
    X, y = hidden_classes(n=900)
    triplets = mined("nearest strangers", X, y, rng)
    triplets[::50, 1] = rng.integers(900, size=60)  # wrong answers, which link the classes
    assert nn_error(X, y, fit(X, triplets)) < nn_error(X, y) / 2


@both
def test_boundary_triplets_that_join_into_no_classes_are_given_up_with_a_warning(fit, rng):
    X, y = waves(1000, rng)
    triplets = ldmlt.select_triplets(X, y)
    triplets[::50, 1] = rng.integers(1000, size=100)
    with pytest.warns(UserWarning, match=GIVES_UP):
        M = fit(X, triplets)
    assert_allclose(shape_of(M), shape_of(np.diag(1 / X.var(axis=0))), atol=1e-6)


def test_a_few_matches_seldom_pass_for_mined_by_chance(rng, capsys):
    """Under the start, a match of these is no nearer than any other pair."""
    for _ in range(40):
        X, pairs = rng.normal(size=(120, 5)), np.arange(120).reshape(60, 2)
        smml.fit_pairs(X, pairs, np.arange(60) < 10, gamma=1, verbose=True)
    assert capsys.readouterr().err.count("not mined") >= 34


@both
def test_verbose_says_when_judgements_are_drawn_anew(fit, rng, capsys):
    X, y = hidden_classes(n=900)
    fit(X, class_triplets(y, 3000, rng), verbose=True)
    assert "anew" not in capsys.readouterr().err
    fit(X, mined("nearest strangers", X, y, rng), verbose=True)
    assert re.search("drawn anew.*(update|solve) takes them as given", capsys.readouterr().err)


@both
def test_verbose_says_whether_judgements_look_mined_and_how_far_the_fit_goes(fit, rng, capsys):
    X, y = hidden_classes(n=900)
    hard = mined("nearest strangers", X, y, rng)
    hard[::50, 1] = rng.integers(900, size=60)
    for triplets in (hard, class_triplets(y, 3000, rng)):
        seen = []
        fit(X, triplets, verbose=True, callback=seen.append)
    word = "gamma" if fit is from_pairs else "steps"
    said = re.findall(rf": (mined|not mined), {word} (\S+)", capsys.readouterr().err)
    looks, how_far = zip(*said, strict=True)
    assert looks == ("mined", "not mined")
    if fit is from_pairs:
        assert 10 * float(how_far[0]) < float(how_far[1])
    else:
        assert 1 == int(how_far[0]) < int(how_far[1]) == len(seen)


def hard_triplets(kind, X, y, rng):
    if kind == "boundary":
        return ldmlt.select_triplets(X, y)
    D = cdist(X, X)
    if kind == "corrections":  # those that the present distance gets wrong
        i, j, k = class_triplets(y, 8000, rng).T
        return np.c_[i, j, k][D[i, j] > D[i, k]]
    triplets = []
    for _ in range(40):  # each row's farthest classmate and nearest stranger in a batch
        batch = rng.choice(len(y), 32, replace=False)
        within, same = D[batch][:, batch], y[batch, None] == y[batch]
        j, k = np.argmax(within * same, axis=1), np.argmin(within + 1e9 * same, axis=1)
        triplets.append(np.c_[batch, batch[j], batch[k]])
    return np.vstack(triplets)


@both
@pytest.mark.parametrize("kind", ["corrections", "batch-hard", "boundary"])
def test_hard_triplets_teach_nearly_as_much_as_random_ones(fit, kind, rng):
    """Of 16 directions 4 part the classes, 4 are loud and 8 faint. Mining inflates the faint."""
    y = np.arange(1400) % 4
    X = rng.normal(size=(1400, 16)) * np.repeat([1, 2, 0.3], [4, 4, 8]) + 2.2 * np.eye(4, 16)[y]
    X = X @ orthonormal(16, 16, rng)
    hard, random = hard_triplets(kind, X[:600], y[:600], rng), class_triplets(y[:600], 1500, rng)
    metrics = None, fit(X[:600], hard), fit(X[:600], random)
    before, after, best = (missed_precision(X[600:], y[600:], M) for M in metrics)
    assert before - after > 0.65 * (before - best) > 0.05


# ---- Other ways of judging


@both
def test_what_both_kinds_of_pair_share_is_not_inflated(fit, rng):
    """A triplet's three rows come from one of 12 sites, and four columns tell only the site."""
    y, site = np.arange(1200) % 4, np.arange(1200) // 100
    X = rng.normal(size=(1200, 12)) + 1.2 * rng.normal(size=(4, 12))[y]
    X = np.c_[X, rng.normal(size=(12, 4))[site] + 0.02 * rng.normal(size=(1200, 4))]
    triplets = np.vstack([100 * k + class_triplets(y[:100], 100, rng) for k in range(12)])
    assert missed_precision(X, y, fit(X, triplets)) < missed_precision(X, y)


@both
def test_matches_across_two_sources_that_differ_by_an_offset_are_found(fit, rng):
    """The dissimilar row is of the anchor's own source, and so starts nearer than its match."""
    ours = rng.normal(size=(800, 12))
    theirs = (
        ours + np.repeat([0.15, 1], 6) * rng.normal(size=ours.shape) + np.repeat([6, 0], [3, 9])
    )
    ours, theirs = np.array([ours, theirs]) @ orthonormal(12, 12, rng)
    rows = np.arange(400)
    M = fit(np.r_[ours[:400], theirs[:400]], np.c_[rows, rows + 400, np.roll(rows, 1)])
    before, after = (
        np.mean(ldmlt.distances(ours[400:], theirs[400:], metric).argmin(axis=1) != rows)
        for metric in (np.eye(12), M)
    )
    assert before > 0.8 and after < 0.15


def round_classes(n, rng):
    y = np.arange(n) % 5
    return rng.normal(size=(n, 16)) + rng.normal(size=(5, 16))[y], y


@both
@pytest.mark.parametrize("count", [100, 3000])
def test_swapped_kinds_give_the_start_and_a_warning_unless_the_caller_insists(fit, count, rng):
    X, y = round_classes(600, rng)
    swapped = class_triplets(y, count, rng)[:, [0, 2, 1]]
    start = shape_of(np.diag(1 / X.var(axis=0)))
    with pytest.warns(UserWarning, match="swapped.*wrong answers") as caught:
        M = fit(X, swapped)
    assert_allclose(shape_of(M), start, atol=1e-6)
    (warning,) = caught
    (keyword,) = INSIST[fit]
    assert warning.filename == __file__ and keyword in str(warning.message)
    assert met(X, swapped, fit(X, swapped, **INSIST[fit])) > met(X, swapped, start) + 0.01


@both
def test_judgements_teach_where_one_class_holds_most_rows(fit, rng):
    X, y = hidden_classes(n=1000)
    is_kept = (y == 0) | (np.arange(1000) < 60)
    X, y = X[is_kept], y[is_kept]
    assert nn_error(X, y, fit(X, class_triplets(y, 2000, rng))) < nn_error(X, y) / 3


def hashed_duplicates(n, rng):
    """n names of three words, then each with typing errors, as counts of hashed letter pairs."""
    letters, frequencies = np.array(list(ascii_lowercase)), 1 / np.arange(2, 28)
    words = rng.choice(letters, (40, 6), p=frequencies / frequencies.sum())
    names = rng.choice(words, (n, 3)).reshape(n, -1)
    typed = np.where(rng.random(names.shape) < 0.1, rng.choice(letters, names.shape), names)
    X = np.zeros((2 * n, 256))
    for row, name in enumerate(map("".join, np.r_[names, typed])):
        for at in range(len(name) - 1):
            X[row, zlib.crc32(name[at : at + 2].encode()) % 256] += 1
    return X


@both
def test_a_hundred_matches_of_hashed_letter_pairs_do_no_harm(fit, rng):
    X, rows = hashed_duplicates(500, rng), np.arange(100)

    def average_precision(M):
        D = ldmlt.distances(X[100:500], X[600:], M)
        ranks = np.flatnonzero(np.eye(400).ravel()[D.ravel().argsort()]) + 1
        return np.mean(np.arange(1, 401) / ranks)

    M = fit(X, np.c_[rows, rows + 500, np.roll(rows, 1) + 500])
    assert average_precision(M) > average_precision(np.eye(256)) - 0.03


@both
def test_repeats_change_nothing(fit, rng):
    X, y = round_classes(300, rng)
    triplets = class_triplets(y, 100, rng)
    repeated = rng.permutation(np.repeat(triplets, rng.integers(1, 20, size=100), axis=0))
    assert_array_equal(fit(X, repeated), fit(X, triplets))


@both
def test_the_majority_of_several_answers_counts(fit, rng):
    X, y = round_classes(300, rng)
    triplets = class_triplets(y, 200, rng)
    answers = rng.permutation(np.r_[triplets, triplets, triplets, triplets[:, [0, 2, 1]]])
    assert_array_equal(fit(X, answers), fit(X, triplets))


@both
def test_both_answers_of_a_tie_count_once(fit, rng):
    X, y = round_classes(300, rng)
    triplets = class_triplets(y, 200, rng)
    settled, asked = triplets[10:], triplets[:10]
    tie = np.r_[asked, asked[:, [0, 2, 1]]]
    M = fit(X, np.r_[settled, tie])
    assert_array_equal(fit(X, np.r_[tie[::-1], settled, tie]), M)
    for other in (settled, np.r_[settled, tie[:10]], np.r_[settled, tie[10:]]):
        assert not np.allclose(fit(X, other), M)


def test_a_pair_with_two_targets_counts_twice():
    options = {"init": [[1.0]], "gamma": 1e6, "regularizer": "frobenius"}
    pairs = [[0, 1], [1, 0]]
    metrics = [
        smml.fit_pairs([[0], [1]], pairs, [0, 0], targets=b, **options) for b in ([4, 9], [9, 4])
    ]
    assert_allclose(np.ravel(metrics), 9, rtol=0.01)


@both
@pytest.mark.parametrize("kind", ["a fifth wrong", "mined"])
def test_good_judgements_on_two_overlapping_classes_are_not_taken_for_swapped(fit, kind, rng):
    """Half of all random pairs are similar, so similar ones can hardly be nearer than those."""
    y = np.arange(1600) % 2
    X = rng.normal(size=(1600, 8)) + 1.8 * np.outer(y, np.arange(8) == 0)
    triplets = class_triplets(y[:600], 3000, rng)
    triplets[:600] = triplets[:600, [0, 2, 1]]
    if kind == "mined":
        triplets = mined("nearest strangers", X[:600], y[:600], rng)
    M = fit(X[:600], triplets)
    assert missed_precision(X[600:], y[600:], M) < missed_precision(X[600:], y[600:]) - 0.01


@both
@pytest.mark.parametrize("count", [100, 300, 500, 2000])
def test_swapped_kinds_on_two_classes_are_caught(fit, count, rng):
    y = np.arange(600) % 2
    X = rng.normal(size=(600, 8)) + y[:, None]
    with pytest.warns(UserWarning, match="swapped"):
        fit(X, class_triplets(y, count, rng)[:, [0, 2, 1]])


def test_the_start_that_swapped_pairs_get_has_the_units_of_their_targets(rng):
    X, y = round_classes(600, rng)
    pairs, similar = as_pairs(class_triplets(y, 1000, rng))
    with pytest.warns(UserWarning, match="swapped"):
        M = smml.fit_pairs(X, pairs, ~similar, targets=(1000, 4000))
    Z = X[pairs[:, 0]] - X[pairs[:, 1]]
    assert np.mean(np.sum(Z @ M * Z, axis=1)) == pytest.approx(2500, rel=0.05)


@both
def test_mined_judgements_reach_scipy_with_the_indices_that_every_version_reads(
    fit, rng, monkeypatch
):
    module, widths = smml if fit is from_pairs else ldmlt, []
    join = module.connected_components

    def spy(links):
        widths.append(links.tocsr().indices.dtype)
        return join(links)

    monkeypatch.setattr(module, "connected_components", spy)
    X, y = waves(1000, rng)
    fit(X, mined("nearest strangers", X, y, rng))
    assert widths == [np.int32]


@both
def test_sparse_rows_are_sent_to_the_recipe_for_text(fit):
    with pytest.raises(TypeError, match="toarray.*fit_compressed.*duplicate records") as caught:
        fit(sparse.csr_array(np.eye(3)), np.array([[0, 1, 2]]))
    assert "SVD" not in str(caught.value)


@both
def test_a_hundred_judgements_with_a_fifth_wrong_still_help(fit, rng):
    changes = []
    for _ in range(12):
        X, y = round_classes(300, rng)
        triplets = class_triplets(y, 100, rng)
        triplets[:20] = triplets[:20, [0, 2, 1]]
        changes.append(missed_precision(X, y, fit(X, triplets)) - missed_precision(X, y))
    assert np.mean(changes) < -0.01 and max(changes) < 0.06
