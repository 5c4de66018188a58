"""What both modules learn from messy data, and how they prepare its rows."""

import re
from functools import partial

import numpy as np
import pytest
from fits import (
    LABELLED,
    each,
    friendly,
    from_labels,
    from_pairs,
    from_stream,
    from_triplets,
    labelled,
    ldmlt_paper,
    ranking,
    works,
)
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import ldmlt
import smml
from conftest import (
    chunked,
    hidden_classes,
    matching_pairs,
    nearest_rows,
    nn_error,
    orthonormal,
    vote_error,
)

# ---- The starting scale


def starting_metric(fit, X, y):
    """Fit with learning all but switched off."""
    if fit is from_pairs:  # a row and itself, which say nothing
        return smml.fit_pairs(X, [[0, 0]], [1], gamma=1e-9)
    if fit is smml.fit:
        return fit(X, y, gamma=1e-9)
    return np.asarray(fit(X, y, strength=0))


@friendly
@pytest.mark.parametrize("n", [400, 20_000])
def test_the_start_is_z_scores_but_gives_all_binary_columns_one_scale(fit, n, rng):
    y, rows = np.arange(n) % 2, np.arange(n)
    X = np.c_[rng.normal(size=(n, 2)) * [1, 50], rows < n // 2, rows % 25 == 3, rows % 400 == 7]
    weights = starting_metric(fit, X, y).diagonal()
    expected = np.r_[1 / X[:, :2].var(axis=0), 2, 2, 2]
    assert_allclose(weights / weights[2], expected / 2, rtol=0.1 if n > 400 else 0.03)


def weights_of_single_ones(fit):
    """Ten long columns hold a single 1, which a sample mostly misses; the last is half ones."""
    n = 20_000
    X = np.c_[np.eye(n, 10), np.arange(n) < n // 2]
    weights = starting_metric(fit, X, np.arange(n) % 2).diagonal()
    return weights[:10] / weights[10]


@friendly
def test_a_column_with_one_rare_value_is_not_taken_for_constant(fit):
    assert weights_of_single_ones(fit).min() > 0.1


@from_labels
def test_a_rare_value_has_the_same_scale_in_the_sample_and_outside_it(fit):
    assert_allclose(weights_of_single_ones(fit), 1, rtol=0.03)


@friendly
@pytest.mark.parametrize(("n", "codes"), [(300, 1), (300, 6), (20_000, 1000)])
def test_codes_do_not_set_the_scale_of_a_column(fit, n, codes, rng):
    X = rng.normal(size=(n, 3))
    X[:codes, 0], X[-codes:, 1] = -9999, 999
    weights = starting_metric(fit, X, np.arange(n) % 2).diagonal()
    assert_allclose(weights / weights[2], 1, rtol=0.5)


@friendly
def test_codes_do_not_set_the_scale_of_a_mostly_zero_column(fit, rng):
    X, y = rng.normal(size=(1000, 3)), np.arange(1000) % 2
    X[:, 1:] = np.arange(1000)[:, None] < 30
    X[100:105, 1], X[200:230, 0] = -9999, 999
    weights = starting_metric(fit, X, y).diagonal()
    assert_allclose(weights / weights[2], [0.5, 1, 1], rtol=0.25)


@each("fit", [ldmlt.fit, smml.fit, from_triplets, from_pairs, from_stream, ldmlt_paper])
@pytest.mark.parametrize("unit", [1e-3, 1e3])
def test_a_column_that_was_constant_counts_for_nothing_until_it_is_learned(fit, unit, rng):
    X, y = hidden_classes()
    first = works(fit, np.c_[X, np.full(300, 5.0)], y)
    noisy = np.c_[X, unit * rng.normal(size=300)]
    assert nn_error(noisy, y, first) == nn_error(X, y, first[:8, :8])
    if fit is not ldmlt_paper:
        assert nn_error(noisy, y, fit(noisy, y, init=first)) < nn_error(X, y) / 2
        telling = np.c_[rng.normal(size=(300, 8)), unit * (y + 0.1 * rng.normal(size=300))]
        assert nn_error(telling, y, fit(telling, y, init=first)) < 0.2


# ---- Wild values


@friendly
def test_a_few_cells_of_a_missing_value_code_do_little_harm(fit, rng):
    X, y = hidden_classes(n=600)
    coded = np.where(rng.random(X.shape) < 0.01, -9999, X)
    assert nn_error(X, y, fit(coded, y)) < 0.7 * nn_error(X, y)


@friendly
def test_codes_are_ignored_in_columns_of_a_large_spread(fit, rng):
    X, y = hidden_classes(n=1200, d=20)
    X *= 150
    coded = np.where(rng.random(X.shape) < 0.01, -9999, X)
    assert nn_error(X, y, fit(coded, y)) < nn_error(X, y, fit(X, y)) + 0.05


@from_labels
def test_a_few_slips_that_all_differ_do_not_set_the_scale(fit, rng):
    X = rng.normal(size=(1000, 3))
    X[:15, 0] = 1000 * (3 + rng.random(15))
    weights = starting_metric(fit, X, np.arange(1000) % 2).diagonal()
    assert_allclose(weights / weights[2], 1, rtol=0.5)


@from_labels
def test_the_larger_of_two_values_among_zeros_is_no_code(fit, rng):
    """A network's features for a few pictures look so."""
    X = np.c_[rng.normal(size=12), np.r_[1, 0.01, np.zeros(10)]]
    weights = starting_metric(fit, X, np.arange(12) % 2).diagonal()
    assert weights[1] < 50 * weights[0]


@from_labels
@pytest.mark.parametrize("far", [45, 100, 1000])
def test_a_rare_class_far_out_in_one_column_is_not_lost_as_codes(fit, far, rng):
    y = np.arange(6000) % 100 == 0
    X = rng.normal(size=(6000, 30))
    X[y, 0] += far
    assert y[4000:][nearest_rows(X[4000:], fit(X[:4000], y[:4000]))[y[4000:]]].all()


@each("fit", [ldmlt.fit, ldmlt.fit_compressed, smml.fit])
def test_values_of_very_different_sizes_leave_a_finite_metric(fit, rng):
    y = np.arange(150) % 8
    X = np.exp(5 * (rng.normal(size=(150, 50)) + y[:, None] * rng.normal(size=50)))
    works(fit, X, y, standardize=False)


def test_a_huge_cell_of_sparse_rows_is_ignored():
    X, y = hidden_classes(n=600)
    filled = X.copy()
    filled[7, 3] = 9.97e36
    assert nn_error(X, y, ldmlt.fit_compressed(sparse.csr_array(filled), y)) < nn_error(X, y) / 2


@from_labels
@pytest.mark.parametrize(("d", "share"), [(8, 0.4), (400, 0.9)])
def test_one_huge_cell_does_little_harm(fit, d, share):
    """netCDF fills a gap with 9.97e36. In float32 the other rows' distances would all be zero."""
    X, y = hidden_classes(n=600)
    X = np.c_[X, np.zeros((600, d - 8))]
    filled = X.copy()
    filled[7, 3] = 9.97e36
    assert nn_error(X, y, fit(filled, y)) < share * nn_error(X, y)


@from_labels
def test_a_code_that_only_one_class_has_gives_its_column_no_weight(fit):
    X, y = hidden_classes(n=600)
    X[np.flatnonzero(y == 0)[:40], 5] = -9999
    weights = fit(X, y).diagonal()
    assert weights[5] < 2.5 * np.median(weights)


@from_labels
def test_with_a_code_in_every_column_a_fit_is_no_worse_than_z_scores(fit, rng):
    y = np.arange(1600) % 10
    X = rng.normal(size=(1600, 16)) + 1.2 * rng.normal(size=(10, 16))[y]
    X[rng.random(X.shape) < 0.03] = -9999
    M, X, y = fit(X[:800], y[:800]), X[800:], y[800:]
    assert nn_error(X, y, M) < nn_error(X / X.std(axis=0), y) + 0.01


@each("fit", [fit for fit in LABELLED if fit is not ranking])  # which is not about neighbours
@pytest.mark.parametrize("kind", ["sentinel", "two sites"])
def test_rows_far_from_the_mean_keep_their_neighbours(fit, kind):
    X, y = hidden_classes(n=600)
    far = np.arange(600) < (1 if kind == "sentinel" else 300)
    M = works(fit, X + 1e5 * far[:, None], y, standardize=False)
    assert nn_error(X[300:], y[300:], M) < nn_error(X[300:], y[300:]) / 2


# ---- The columns' weights


@from_labels
def test_a_category_that_means_nothing_gets_little_weight(fit, rng):
    X = np.c_[rng.normal(size=(600, 5)), np.eye(10)[rng.integers(10, size=600)]]
    shares = fit(X, X[:, 0] + 0.2 * rng.normal(size=600) > 0).diagonal() * X.var(axis=0)
    assert shares[5:].sum() < 0.4 * shares.sum()


def column_weights(fit, X, y):
    """Let a fit weigh the columns but take no step; return its weights beside the start's."""
    no_steps = {"gamma": 1e-9} if fit is smml.fit else {"alpha": 1e-12, "strength": 1}
    M = fit(X, y, **no_steps)
    return M.diagonal() / starting_metric(ldmlt.fit, X, y).diagonal()


@from_labels
def test_weighing_raises_a_telling_column(fit, rng):
    y = np.arange(600) % 4
    X = np.c_[y + 0.3 * rng.normal(size=600), rng.normal(size=(600, 7))]
    weights = column_weights(fit, X, y)
    assert weights[0] > 3 * weights[1:].max()


@from_labels
def test_chance_alone_moves_hardly_any_weight(fit, rng):
    weights = column_weights(fit, rng.normal(size=(600, 40)), np.arange(600) % 2)
    assert np.mean(np.isclose(weights, np.median(weights), rtol=0.02)) > 0.7


@from_labels
def test_principal_components_do_about_as_well_as_by_their_euclidean_distance(fit, rng):
    """Z-scores blow the many faint components up, and only the first ten tell the class."""
    y = np.arange(1500) % 10
    X = rng.normal(size=(1500, 200))
    X[:, :10] += 1.3 * rng.normal(size=(10, 10))[y]
    X /= np.arange(1, 201)
    M, X, y = fit(X[:500], y[:500]), X[500:], y[500:]
    assert nn_error(X, y, M) < nn_error(X, y) + 0.06  # z-scores add 0.55


@from_labels
@pytest.mark.parametrize(("n", "gap"), [(100, 1.6), (600, 1.2)])
def test_a_few_real_columns_are_found_among_many(fit, n, gap, rng):
    y = np.arange(n) % 2
    X = rng.normal(size=(n, 150))
    X[:, :3] += gap * y[:, None]
    weights = fit(X, y).diagonal() * X.var(axis=0)
    assert weights[:3].mean() > (1.5 if n == 100 else 3) * np.median(weights)


# ---- Rare classes and wrong labels


@labelled
def test_thousands_of_tiny_classes(fit, rng):
    y = rng.permutation(np.repeat(np.arange(6000), 2 + np.arange(6000) % 2))
    X = rng.normal(size=(len(y), 10)) * np.repeat([0.05, 1], 5)
    X[:, :5] += rng.normal(size=(6000, 5))[y]
    assert nn_error(X, y, works(fit, X, y)) < 0.4 * nn_error(X, y)


@labelled
def test_a_rare_class_is_not_sampled_away(fit, rng):
    y = np.zeros(30_030, int)
    y[rng.choice(len(y), 30, replace=False)] = 1
    X = rng.normal(size=(len(y), 12))
    X[y == 1, 0] = 4.5 + 0.3 * X[y == 1, 0]
    weights = works(fit, X, y).diagonal()
    assert weights[0] > 1.5 * weights[1:].max()


@from_labels
def test_each_of_several_rare_classes_raises_its_own_column(fit, rng):
    y = np.r_[np.repeat(np.arange(4), 60), np.full(100_000, 4)]
    X = rng.normal(size=(len(y), 12))
    X[np.arange(240), y[:240]] = 4.5 + 0.3 * rng.normal(size=240)
    weights = column_weights(fit, X, y)
    assert weights[:4].min() > 2 * np.median(weights[4:])


@from_labels
def test_matching_pairs_are_learned_beside_one_large_class(fit, rng):
    X, y, missed = matching_pairs(300, np.repeat([0.1, 1.5], [5, 15]), rng)
    M = fit(np.r_[X, rng.normal(size=(3000, 20))], np.r_[y, np.full(3000, 300)])
    assert missed(M) < 0.5 * missed(np.eye(20))


@labelled
def test_wrong_labels_do_not_stop_learning(fit, rng):
    X, y = hidden_classes(n=900)
    wrong = np.where(rng.random(900) < 0.2, (y + rng.integers(1, 3, 900)) % 3, y)
    assert nn_error(X, y, fit(X, wrong)) < 0.6 * nn_error(X, y)


@from_labels
def test_half_of_the_labels_shuffled_among_many_classes_do_no_harm(fit, rng):
    """Anchors with wrong labels would whiten the rows, and so inflate the faint directions."""
    y = np.arange(9000) % 30
    X = rng.normal(size=(9000, 16)) * np.repeat([0.35, 0.15], [4, 12])
    X[:, :4] += rng.normal(size=(30, 4))[y]
    X = X @ orthonormal(16, 16, rng)
    spoiled = np.where(rng.random(8000) < 0.5, rng.permutation(y[:8000]), y[:8000])
    error = partial(vote_error, X[:8000], y[:8000], X[8000:], y[8000:])
    assert error(fit(X[:8000], spoiled)) < error(np.eye(16)) + 0.03


@from_labels
def test_ten_known_cases_are_little_evidence_among_any_number_of_rows(fit, rng):
    """The cases are like any other rows, so whatever is learned is noise."""
    tables, y = rng.normal(size=(6, 20_000, 16)), np.arange(20_000) < 10
    assert np.mean([np.log(column_weights(fit, X, y)).std() for X in tables]) < 1.2
    seen = []
    fit(tables[0], y, callback=seen.append)
    assert len(seen) == 4 if fit is ldmlt.fit else len(seen) < 10


# ---- What a sample must keep


def views(y, rng):
    """Rows of the identities y. A third of their 30 directions is noisy."""
    noise = np.repeat([2, 0.4], [10, 20]) * rng.normal(size=(len(y), 30))
    turn = orthonormal(30, 30, np.random.default_rng(9))
    return (rng.normal(size=(y.max() + 1, 30))[y] + noise) @ turn


def missed_views(M, rng):
    """The share of new identities whose second view is not the nearest: 0.9 with no learning."""
    y = np.arange(2000) // 2
    return nn_error(views(y, rng), y, M)


def in_chunks(X, y):
    return ldmlt.fit_stream(chunked(X, y, 5000))


@each("fit", [ldmlt.fit, smml.fit, in_chunks])
@pytest.mark.parametrize("lone", [20_000, 200_000])
def test_a_few_duplicates_among_many_lone_rows_are_learned(fit, lone, rng):
    y = np.r_[:500, : lone + 500]
    assert missed_views(fit(views(y, rng), y), rng) < 0.2


@from_labels
@pytest.mark.parametrize("frames", [30, 400])
def test_one_photo_beside_a_long_track_is_learned(fit, frames, rng):
    groups = np.repeat(np.arange(600), np.tile([frames, 1], 300))
    X = views(np.arange(600) // 2, rng)[groups] + 0.3 * rng.normal(size=(len(groups), 30))
    assert missed_views(fit(X, groups // 2, groups=groups), rng) < 0.2


@each("fit", [ldmlt.fit, smml.fit, in_chunks])
@pytest.mark.parametrize("idle", [900, 12_000])
def test_many_rows_that_are_nearly_alike_do_not_make_the_others_wild(fit, idle, rng):
    X, y = hidden_classes(n=600)
    at_rest = X.min(axis=0) + 0.01 * rng.normal(size=(idle, 8))
    M = fit(np.r_[X, at_rest], np.r_[y, np.full(idle, 3)])
    assert nn_error(X, y, M) < nn_error(X, y) / 2


# ---- Copies


@friendly
@pytest.mark.parametrize("kind", ["constant", "dependent", "repeated", "mislabelled", "lone"])
def test_redundant_or_odd_rows_and_columns_cost_little(fit, kind):
    X, y = hidden_classes()
    clean, n = nn_error(X, y, fit(X, y)), len(y)
    if kind == "constant":
        X = np.c_[X, np.zeros(n), np.full(n, 0.1), np.full(n, 1e9)]
    elif kind == "dependent":
        X = np.c_[X, X[:, 2], X[:, 3] - 2 * X[:, 4]]
    elif kind == "repeated":
        X, y = np.tile(X, (2, 1)), np.tile(y, 2)
    elif kind == "mislabelled":
        X, y = np.r_[X, X[:6]], np.r_[y, (y[:6] + 1) % 3]
    else:
        X, y = np.r_[X, X[:3] + 0.3], np.r_[y, 3, 4, 4]
    assert nn_error(X[:n], y[:n], works(fit, X, y)) <= clean + 0.06


@labelled
@pytest.mark.parametrize(("n", "count"), [(300, 12), (60, 18)])
def test_near_copies_do_not_stop_learning(fit, n, count, rng):
    X, y = hidden_classes()
    copies = np.repeat(X[:n], count, axis=0) + 0.01 * rng.normal(size=(n * count, 8))
    assert nn_error(X, y, fit(copies, np.repeat(y[:n], count))) < nn_error(X, y) / 2


@friendly
@pytest.mark.parametrize("d", [60, 200, 500])
def test_exact_copies_with_clashing_labels_leave_a_finite_metric(fit, d, rng):
    for value in (0.1, 0.3, 0.7):  # equal entries round alike, which can hide a copy's zero
        X = (rng.random((120, d)) < 0.1).astype(float)
        X[:20] = value if value < 0.5 else X[20:].mean(axis=0)  # as blank rows are filled
        works(fit, X, np.arange(120) % 2, standardize=value > 0.2)


def test_triplets_among_rows_that_differ_only_by_rounding_leave_a_finite_metric(rng):
    for _ in range(20):
        X = np.repeat(rng.normal(size=(10, 30)), 3, axis=0)
        X[:, 0] *= 1 + 4e-16 * rng.normal(size=30)
        assert np.isfinite(ldmlt.fit_triplets(X, np.arange(30).reshape(10, 3))).all()


# ---- Several rows a subject

grouped = each("fit", [ldmlt.fit, ranking, ldmlt.fit_regression, ldmlt.fit_compressed, smml.fit])


def tracks(people, frames, rng):
    """Two cameras see each person. A camera moves a whole track, mostly in 4 of 16 directions."""
    camera = np.repeat([3, 0.1], [4, 12]) * rng.normal(size=(people, 2, 1, 16))
    X = (
        rng.normal(size=(people, 1, 1, 16))
        + camera
        + 0.2 * rng.normal(size=(people, 2, frames, 16))
    )
    return X.reshape(-1, 16) @ orthonormal(16, 16, np.random.default_rng(5))


@each("fit", [ldmlt.fit, ldmlt.fit_compressed, smml.fit])
@pytest.mark.parametrize(("people", "frames"), [(80, 12), (600, 12)])
def test_groups_teach_what_changes_between_tracks(fit, people, frames, rng):
    X, new = tracks(people, frames, rng), tracks(200, 1, rng)
    track, who = np.arange(len(X)) // frames, np.arange(400) // 2
    M = works(fit, X, track // 2, groups=track)
    assert nn_error(new, who, M) < 0.15
    assert people > 80 or nn_error(new, who, fit(X, track // 2)) > 0.35


@each("fit", [ldmlt.fit, smml.fit])
def test_sampling_keeps_partners_from_a_small_second_group(fit, rng):
    X, y = hidden_classes(n=60_000)
    groups, seen = np.arange(60_000) < 600, []
    M = fit(X, y, groups=groups, callback=seen.append)
    assert nn_error(X[:600], y[:600], M) < 0.7 * nn_error(X[:600], y[:600])
    assert fit is smml.fit or seen[0].updates


@grouped
def test_any_names_and_any_number_of_groups_work(fit):
    X, y = hidden_classes()
    for count in (2, 3, 300):
        groups = np.arange(300) * count // 300
        M = works(fit, X, y, groups=groups)
        assert nn_error(X, y, M) < nn_error(X, y, fit(X, y)) + 0.2  # two cannot be checked
        assert_array_equal(np.asarray(fit(X, y, groups=[f"s{9 - g}" for g in groups])), M)


def test_the_checks_folds_keep_groups_whole(capsys, rng):
    """Labels are random by subject, so only a leak could predict them."""
    subject = np.arange(400) // 5
    X = 3 * rng.normal(size=(80, 6))[subject] + rng.normal(size=(400, 6))
    ldmlt.fit(X, subject % 4, groups=subject, verbose=True)
    assert float(re.search(r"loss ([\d.]+)", capsys.readouterr().err)[1]) > 0.45
