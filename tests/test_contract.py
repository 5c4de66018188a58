"""What both modules promise alike about their input, their options and their results."""

import inspect
import re
from decimal import Decimal
from enum import Enum
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import ldmlt
import smml
from conftest import (
    hidden_classes,
    matching_pairs,
    nearest_rows,
    nn_error,
    orthonormal,
    peak_bytes,
    random_metric,
)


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


def each(name, functions):
    ids = [f"{f.__module__}.{f.__name__}".removeprefix("test_contract.") for f in functions]
    return pytest.mark.parametrize(name, functions, ids=ids)


LABELLED = [ldmlt.fit, smml.fit, ldmlt.fit_compressed, from_stream, ranking]
FRIENDLY = [*LABELLED, ldmlt.fit_regression, from_triplets, from_pairs]
labelled, friendly = each("fit", LABELLED), each("fit", FRIENDLY)
every_setting = each("fit", [*FRIENDLY, ldmlt_paper, smml_paper])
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


def whole_numbers():
    X, y = hidden_classes(n=90, d=4)
    return np.round(20 * X + 100), y


# ---- Input that works


@friendly
def test_containers_and_dtypes_change_nothing(fit):
    X, y = whole_numbers()
    frozen = X.copy()
    frozen.flags.writeable = False
    M = works(fit, X, y)
    dtypes = (np.uint8, np.int64, np.float16, np.float32, np.longdouble, object, ">f8")
    for variant in (
        X.tolist(),
        np.asfortranarray(X),
        np.repeat(X, 2, axis=1)[:, ::2],
        np.ma.masked_array(X),
        frozen,
        [[Decimal(x) for x in row] for row in X],
        *(X.astype(dtype) for dtype in dtypes),
    ):
        assert_array_equal(np.asarray(fit(variant, y)), M)
    assert_array_equal(np.asarray(fit(X > 100, y)), np.asarray(fit(1.0 * (X > 100), y)))


@labelled
def test_pandas_tables(fit):
    pd = pytest.importorskip("pandas")
    X, y = whole_numbers()
    X[:, 3] = X[:, 3] > 100
    table = pd.DataFrame(X, index=np.arange(90)[::-1]).astype({0: "Int64", 1: "category", 3: bool})
    names = pd.Series(np.array(["b", "a", "c"])[y])
    for labels in (names, names.astype("category"), names.astype("string"), names.to_frame()):
        assert_array_equal(np.asarray(fit(table, labels)), np.asarray(fit(X, y)))
    with pytest.raises(ValueError, match=r"y\[4\]"):
        fit(table, names.astype("string").mask(names.index == 4))
    assert_array_equal(np.asarray(fit(table.astype({1: float}), y)), np.asarray(fit(X, y)))
    with pytest.raises(TypeError, match="text"):
        fit(table.assign(name=names), y)
    with pytest.raises(TypeError, match="real numbers"):
        fit(table.assign(day=pd.Timestamp("2020-01-01")), y)
    table.iloc[7, 0] = pd.NA
    with pytest.raises(ValueError, match=r"X\[7, 0\]"):
        fit(table.astype({1: float}), y)


@labelled
def test_the_names_of_classes_change_nothing(fit):
    X, y = whole_numbers()
    y = y % 2
    M = np.asarray(fit(X, y))
    for names in (["no", "yes"], [False, True], [-1, 1], [1, -1], [0.5, 7.25], [b"a", b"b"]):
        assert_array_equal(np.asarray(fit(X, np.array(names)[y])), M)
    assert_array_equal(np.asarray(fit(X, [[1, "a"][c] for c in y])), M)
    assert_array_equal(np.asarray(fit(X, y[:, None])), M)
    animals = list(Enum("Species", {"CAT": "cat", "DOG": "dog"}, type=str))
    for items in (animals, [np.array(0), np.array(1)]):
        assert_array_equal(np.asarray(fit(X, [items[c] for c in y])), M)


@every_setting
def test_units_and_origins_change_no_neighbour(fit):
    X, y = hidden_classes()
    other = (X + 1000) * np.geomspace(1e-8, 1e8, 8)
    # Over hundreds of online epochs, rounding grows into another path to the same optimum.
    options = {"callback": lambda progress: progress.iteration == 3} if fit is smml_paper else {}
    metric, other_metric = fit(X, y, **options), fit(other, y, **options)
    assert np.mean(nearest_rows(X, metric) == nearest_rows(other, other_metric)) > 0.98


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


@every_setting
@pytest.mark.parametrize(
    "kind", ["one column", "wide", "four rows", "three rows", "apart", "equal"]
)
def test_degenerate_shapes(fit, kind, rng):
    n, d = {"one column": (60, 1), "wide": (12, 90), "four rows": (4, 2), "three rows": (3, 2)}.get(
        kind, (60, 3)
    )
    y = np.arange(n) % 2
    X = rng.normal(size=(n, d)) + (1000 if kind == "apart" else 20) * y[:, None]
    M = works(fit, X * (kind != "equal"), y)
    assert kind in ("equal", "three rows") or nn_error(X, y, M) == 0


@labelled
@pytest.mark.parametrize("size", [1e-100, 1e100])
def test_extreme_sizes_without_standardizing(fit, size):
    X, y = hidden_classes()
    assert nn_error(X, y, works(fit, X * size, y, standardize=False)) < nn_error(X, y) / 2


@each("fit", [fit for fit in LABELLED if fit is not ranking])  # which is not about neighbours
@pytest.mark.parametrize("kind", ["sentinel", "two sites"])
def test_rows_far_from_the_mean_keep_their_neighbours(fit, kind):
    X, y = hidden_classes(n=600)
    far = np.arange(600) < (1 if kind == "sentinel" else 300)
    M = works(fit, X + 1e5 * far[:, None], y, standardize=False)
    assert nn_error(X[300:], y[300:], M) < nn_error(X[300:], y[300:]) / 2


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


def test_fewer_constraints_than_columns(rng):
    X, y = rng.normal(size=(6, 20)), np.zeros(6)
    M = works(lambda X, y: ldmlt.fit_triplets(X, [[0, 1, 2], [0, 2, 1], [3, 3, 3]]), X, y)
    assert np.linalg.matrix_rank(M) == 20
    works(lambda X, y: ldmlt.fit_triplets(X, [[3, 3, 3]]), X, y)
    for labels, sign in (([1, 1], -1), ([0, 0], 1)):
        M = smml.fit_pairs(X, [[0, 1], [2, 3]], labels, init=np.eye(20))
        Z = X[[0, 2]] - X[[1, 3]]
        works(lambda X, y, s=labels: smml.fit_pairs(X, [[0, 1], [2, 3]], s), X, y)
        assert sign * np.sum(Z @ (M - np.eye(20)) * Z) > 0


def test_rank_is_lowered_to_what_the_data_have():
    X, y = hidden_classes(d=3)
    X = np.c_[X, X @ np.ones((3, 4))]
    assert ldmlt.fit_compressed(X, y, rank=50).U.shape == (7, 3)
    assert len(smml.components(smml.fit(X, y, rank=50))) <= 3


# ---- Messy data

from_labels = each("fit", [ldmlt.fit, smml.fit])


def starting_metric(fit, X, y):
    """Fit with learning all but switched off."""
    if fit in (smml.fit, from_pairs):
        return fit(X, y, gamma=1e-9)
    return np.asarray(fit(X, y, strength=0))


@friendly
@pytest.mark.parametrize("n", [400, 20_000])
def test_the_start_is_z_scores_but_gives_all_binary_columns_one_scale(fit, n, rng):
    y, rows = np.arange(n) % 2, np.arange(n)
    X = np.c_[rng.normal(size=(n, 2)) * [1, 50], rows < n // 2, rows % 25 == 3, rows == 7]
    weights = starting_metric(fit, X, y).diagonal()
    expected = np.r_[1 / X[:, :2].var(axis=0), 2, 2, 2]
    assert_allclose(weights / weights[2], expected / 2, rtol=0.1 if n > 400 else 0.01)


@friendly
def test_a_few_cells_of_a_missing_value_code_do_little_harm(fit, rng):
    X, y = hidden_classes(n=600)
    coded = np.where(rng.random(X.shape) < 0.01, -9999, X)
    assert nn_error(X, y, fit(coded, y)) < 0.7 * nn_error(X, y)


@from_labels
@pytest.mark.parametrize(("d", "share"), [(8, 0.4), (400, 0.9)])
def test_one_huge_cell_does_little_harm(fit, d, share):
    """netCDF fills a gap with 9.97e36. In float32 the other rows' distances would all be zero."""
    X, y = hidden_classes(n=600)
    X = np.c_[X, np.zeros((600, d - 8))]
    filled = X.copy()
    filled[7, 3] = 9.97e36
    assert nn_error(X, y, fit(filled, y)) < share * nn_error(X, y)


@friendly
def test_codes_do_not_set_the_scale_of_a_mostly_zero_column(fit, rng):
    X, y = rng.normal(size=(1000, 3)), np.arange(1000) % 2
    X[:, 1:] = np.arange(1000)[:, None] < 30
    X[100:105, 1], X[200:230, 0] = -9999, 999
    weights = starting_metric(fit, X, y).diagonal()
    assert_allclose(weights / weights[2], [0.5, 1, 1], rtol=0.25)


@from_labels
def test_with_a_code_in_every_column_a_fit_is_no_worse_than_z_scores(fit, rng):
    y = np.arange(1600) % 10
    X = rng.normal(size=(1600, 16)) + 1.2 * rng.normal(size=(10, 16))[y]
    X[rng.random(X.shape) < 0.03] = -9999
    M, X, y = fit(X[:800], y[:800]), X[800:], y[800:]
    assert nn_error(X, y, M) < nn_error(X / X.std(axis=0), y) + 0.01


@from_labels
def test_a_category_that_means_nothing_gets_little_weight(fit, rng):
    X = np.c_[rng.normal(size=(600, 5)), np.eye(10)[rng.integers(10, size=600)]]
    shares = fit(X, X[:, 0] + 0.2 * rng.normal(size=600) > 0).diagonal() * X.var(axis=0)
    assert shares[5:].sum() < 0.4 * shares.sum()


@both
def test_weighing_raises_the_telling_columns_and_lowers_the_misleading(module, rng):
    y = np.arange(600) % 4
    X = np.c_[y + 0.3 * rng.normal(size=600), rng.normal(size=(600, 3))]
    samples = [module._Classes(y).draw(600, rng)]
    scale = module._weigh_columns(X, samples, X.std(axis=0), 0.5, 1) / X.std(axis=0)
    assert scale[0] < 0.8 and scale[1:].max() > 1.2 and scale[1:].min() > 1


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
def test_matching_pairs_are_learned_beside_one_large_class(fit, rng):
    X, y, missed = matching_pairs(300, np.repeat([0.1, 1.5], [5, 15]), rng)
    M = fit(np.r_[X, rng.normal(size=(3000, 20))], np.r_[y, np.full(3000, 300)])
    assert missed(M) < 0.5 * missed(np.eye(20))


@labelled
def test_wrong_labels_do_not_stop_learning(fit, rng):
    X, y = hidden_classes(n=900)
    wrong = np.where(rng.random(900) < 0.2, (y + rng.integers(1, 3, 900)) % 3, y)
    assert nn_error(X, y, fit(X, wrong)) < 0.6 * nn_error(X, y)


@labelled
def test_near_copies_do_not_stop_learning(fit, rng):
    X, y = hidden_classes()
    copies = np.repeat(X, 12, axis=0) + 0.01 * rng.normal(size=(3600, 8))
    assert nn_error(X, y, fit(copies, np.repeat(y, 12))) < nn_error(X, y) / 2


@friendly
@pytest.mark.parametrize("d", [60, 200, 500])
def test_exact_copies_with_clashing_labels_leave_a_finite_metric(fit, d, rng):
    for value in (0.1, 0.3, 0.7):  # equal entries round alike, which can hide a copy's zero
        X = (rng.random((120, d)) < 0.1).astype(float)
        X[:20] = value if value < 0.5 else X[20:].mean(axis=0)  # as blank rows are filled
        works(fit, X, np.arange(120) % 2, standardize=value > 0.2)


@pytest.mark.parametrize("d", [60, 200, 1000])
def test_an_exact_copy_is_no_neighbour_at_any_width(d, rng):
    """In float32, a product leaves two equal rows a distance that grows with their width."""
    for value in (0.1, 0.3, 0.7, 1.9):
        X = np.zeros((40, d))
        X[:8] = value
        _, neighbours = ldmlt._search(X, ldmlt._Classes(np.arange(40) // 4).draw(40, rng), 1)
        assert neighbours.distances.min() > 0.9 * d * value**2


def test_triplets_among_rows_that_differ_only_by_rounding_leave_a_finite_metric(rng):
    for _ in range(20):
        X = np.repeat(rng.normal(size=(10, 30)), 3, axis=0)
        X[:, 0] *= 1 + 4e-16 * rng.normal(size=30)
        assert np.isfinite(ldmlt.fit_triplets(X, np.arange(30).reshape(10, 3))).all()


@from_labels
@pytest.mark.parametrize(("n", "gap"), [(100, 1.6), (600, 1.2)])
def test_a_few_real_columns_are_found_among_many(fit, n, gap, rng):
    y = np.arange(n) % 2
    X = rng.normal(size=(n, 150))
    X[:, :3] += gap * y[:, None]
    weights = fit(X, y).diagonal() * X.var(axis=0)
    least = 2 if n == 100 else {ldmlt.fit: 3, smml.fit: 5}[fit]  # more than with no weighing
    assert weights[:3].mean() > least * np.median(weights)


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


@each("fit", [*LABELLED, ldmlt.disorder])
@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (" red oak ", "' red oak '"),
        ("Red Oak", "'Red Oak'"),
        ("red\N{NO-BREAK SPACE}oak", "two classes"),
        (7, r"7 \(int\)"),
        ("7.0", "'7.0'"),
        (" ", "means none"),
        ("nan", "means none"),
    ],
)
def test_odd_labels_get_one_warning(fit, odd, message):
    y = [odd, odd, *["red oak", "7"] * 14]
    with pytest.warns(UserWarning, match=message) as caught:
        fit(X0, y)
    assert [warning.filename for warning in caught] == [__file__]


@labelled
@pytest.mark.parametrize("dtype", [float, object, str])
def test_a_target_with_repeated_fractions_gets_one_warning(fit, dtype):
    X, _ = hidden_classes()
    with pytest.warns(UserWarning, match="fit_regression") as caught:
        fit(X, np.round(X[:, 0], 1).astype(dtype))
    assert len(caught) == 1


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
def test_sampling_keeps_partners_from_a_tiny_second_group(fit, rng):
    X, y = hidden_classes(n=60_000)
    groups, seen = np.arange(60_000) < 30, []
    M = fit(X, y, groups=groups, callback=seen.append)
    assert nn_error(X[:600], y[:600], M) < 0.7 * nn_error(X[:600], y[:600])
    assert fit is smml.fit or all(progress.updates for progress in seen)


@grouped
def test_any_names_and_any_number_of_groups_work(fit):
    X, y = hidden_classes()
    for count in (2, 3, 300):
        groups = np.arange(300) * count // 300
        M = works(fit, X, y, groups=groups)
        assert nn_error(X, y, M) < nn_error(X, y, fit(X, y)) + 0.03
        assert_array_equal(np.asarray(fit(X, y, groups=[f"s{9 - g}" for g in groups])), M)


def test_the_checks_folds_keep_groups_whole(capsys, rng):
    """Labels are random by subject, so only a leak could predict them."""
    subject = np.arange(400) // 5
    X = 3 * rng.normal(size=(80, 6))[subject] + rng.normal(size=(400, 6))
    ldmlt.fit(X, subject % 4, groups=subject, verbose=True)
    assert float(re.search(r"loss ([\d.]+)", capsys.readouterr().err)[1]) > 0.45


@grouped
def test_bad_groups(fit):
    X, y = hidden_classes(n=30)
    for groups, message in (
        (np.zeros(30), "only one group"),
        (y, "no class lies in two"),
        (np.arange(29), r"groups.*length 30"),
        (["a", "b", None] * 10, r"groups\[2\] is None"),
    ):
        with pytest.raises(ValueError, match=message):
            fit(X, y, groups=groups)
    if fit is not ldmlt.fit_regression:
        with pytest.raises(ValueError, match="'random' takes no groups"):
            fit(X, y, groups=np.arange(30), strategy="random")


# ---- Options


@friendly
def test_the_seed_alone_decides(fit):
    X, y = hidden_classes(n=2500)
    state = np.random.get_state()[1].copy()
    M = np.asarray(fit(X, y, random_state=5))
    assert_array_equal(np.asarray(fit(X, y, random_state=np.random.default_rng(5))), M)
    for n_jobs in () if fit is from_triplets else (1, 3, -1):
        assert_array_equal(np.asarray(fit(X, y, random_state=5, n_jobs=n_jobs)), M)
    fresh = np.asarray(fit(X, y, random_state=None))
    assert fit in (from_pairs, from_triplets) or not np.array_equal(fresh, M)  # they learn from all
    assert_array_equal(np.random.get_state()[1], state)


@every_setting
def test_verbose_and_callback(fit, capsys):
    X, y = hidden_classes()
    if fit is from_triplets:
        fit = partial(fit, max_iter=3)
    seen = []
    M = fit(X, y, callback=seen.append)
    assert capsys.readouterr() == ("", "")
    assert [progress.iteration for progress in seen] == list(range(1, len(seen) + 1))
    assert_array_equal(np.asarray(seen[-1].metric), np.asarray(M))
    early = fit(X, y, verbose=True, callback=lambda progress: progress.iteration == 2)
    assert_array_equal(np.asarray(early), np.asarray(seen[1].metric))
    out, err = capsys.readouterr()
    checked = fit in (ldmlt.fit, ldmlt.fit_regression, ldmlt.fit_compressed, ranking)
    assert out == "" and len(err.splitlines()) == 2 + checked


@each("fit", [ldmlt.fit, smml.fit, from_triplets, from_pairs, from_stream])
def test_init_is_in_the_units_of_x_and_may_be_singular(fit):
    X, y = hidden_classes()
    X = X * np.geomspace(1e-6, 1e6, 8)
    start = smml.fit(X, y, rank=2)
    kept = start.copy()
    assert nn_error(X, y, works(fit, X, y, init=start)) < 0.1
    assert_array_equal(start, kept)


@each("fit", [ldmlt.fit, smml.fit, from_triplets, from_pairs, from_stream])
def test_an_init_in_wildly_wrong_units_leaves_a_finite_metric(fit):
    X, y = hidden_classes(n=60, d=3)
    assert np.isfinite(fit(X * [1e-130, 1, 1e130], y, init=np.eye(3))).all()


@both
def test_init_may_be_a_pseudo_inverse_with_its_rounding_noise(module, rng):
    X, y = hidden_classes()
    X[:, 3] = 0
    start = np.linalg.pinv(np.cov(X.T))
    start[3], start[:, 3] = 1e-16 * rng.normal(size=(2, 8))
    assert nn_error(X, y, works(module.fit, X, y, init=start)) < 0.1


# ---- components and transform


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
@pytest.mark.parametrize("kind", ["plain", "units", "tied values", "tied signs"])
def test_transform_keeps_its_coordinates(module, kind, rng):
    for _ in range(20):
        X, M = rng.normal(size=(9, 6)), random_metric(6, rng, 0.1, 9)
        if kind == "units":
            units = np.geomspace(1e-6, 1e6, 6)
            X, M = X * units, M / np.outer(units, units)
        elif kind == "tied values":
            M = np.eye(6) + np.outer(X[0], X[0])
        elif kind == "tied signs":  # as the two columns of a yes-or-no category give
            swap = np.ix_([1, 0, 2, 3, 4, 5], [1, 0, 2, 3, 4, 5])
            M = M + M[swap]
        assert_allclose(module.transform(X, M), released_transform(X, M), atol=1e-9)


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
        with pytest.raises(ValueError, match="'visits' in [XY], but 'age' in M"):
            call(table.iloc[:, ::-1], named)


@both
def test_names_that_are_numbers_may_come_back_as_text(module, rng):
    pd = pytest.importorskip("pandas")
    table = pd.DataFrame(rng.normal(size=(9, 3)), columns=[400, 402, 404])
    M = pd.DataFrame(np.diag([1.0, 2, 3]), columns=["400", "402", "404"])
    assert_array_equal(module.transform(table, M), module.transform(table, M.to_numpy()))
    with pytest.raises(ValueError, match="'404' in X, but '400' in M"):
        module.transform(table.iloc[:, ::-1], M)


# ---- Input that is refused

X0, Y0 = hidden_classes(n=30, d=3)
HALF = np.eye(3) / 2
TAKE_X = {
    **{f"{f.__module__}.{f.__name__}": lambda X, f=f: f(X, Y0) for f in FRIENDLY},
    "disorder": lambda X: ldmlt.disorder(X, Y0),
    "select_triplets": lambda X: ldmlt.select_triplets(X, Y0),
    "update": lambda X: ldmlt.update(HALF, X, [[0, 1, 2]], rho=1, alpha=0.1),
    "update_compressed": lambda X: ldmlt.update_compressed(
        HALF, np.eye(3), X, [], rho=1, alpha=0.1
    ),
    "incremental_svd": lambda X: ldmlt.incremental_svd([X], 2),
    "ldmlt.transform": lambda X: ldmlt.transform(X, HALF),
    "smml.transform": lambda X: smml.transform(X, HALF),
    "distances": lambda X: ldmlt.distances(X, X0, HALF),
    "components": lambda X: smml.components(HALF, X=X),
    "solve": lambda X: smml.solve(X, Y0 == 0, (1, 2), gamma=1),
}
TAKE_SPARSE = {"ldmlt.fit_compressed", "update_compressed", "incremental_svd"}


def spoiled(array, place, value, dtype=float):
    array = array.astype(dtype)
    array[place] = value
    return array


@pytest.mark.parametrize("name", TAKE_X)
def test_bad_rows(name):
    for X, message in (
        (spoiled(X0, np.s_[4:, 2], np.nan), r"[XZ]\[4, 2\] is nan"),
        (spoiled(X0, (5, 1), -np.inf, np.float32), r"[XZ]\[5, 1\] is -inf"),
        (spoiled(X0, (5, 1), None, object), r"[XZ]\[5, 1\] is None"),
        (spoiled(X0, (5, 1), "1.5", object), r"text.*\[5, 1\]"),
        (np.ma.masked_equal(X0, X0[2, 1]), r"[XZ]\[2, 1\] is masked"),
        (X0.astype(str), "text"),
        (spoiled(X0, (17, 1), "#DIV/0!", str), r"\[17, 1\] is '#DIV/0!'"),
        (spoiled(X0.astype(str), (9, 2), "1,5", object).tolist(), r"\[9, 2\] is '1,5'"),
        (X0 + 1j, "complex"),
        (X0[:, 0], r"2-D.*\(30,\)"),
        (X0[:, :, None], "2-D"),
        ([[1, 2], [3]], "2-D"),
        (X0[:0], "empty|length 0"),
        (X0[:, :0], "empty"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            TAKE_X[name](X)
    if name in TAKE_SPARSE:
        with pytest.raises(ValueError, match=r"X\[4, 2\] is nan"):
            TAKE_X[name](sparse.csc_matrix(spoiled(X0, (4, 2), np.nan)))
    else:
        remedy = (
            "TruncatedSVD"
            if name.endswith(("from_triplets", "from_pairs", "regression"))
            else "fit_compressed"
        )
        with pytest.raises(TypeError, match=f"toarray.*{remedy}"):
            TAKE_X[name](sparse.csr_matrix(X0))


@pytest.mark.parametrize("name", TAKE_X)
def test_a_tables_bad_cell_is_named_by_its_column(name):
    pd = pytest.importorskip("pandas")
    for value, dtype in ((np.nan, float), (None, object), ("n/a", object)):
        table = pd.DataFrame(spoiled(X0, (7, 1), value, dtype), columns=["age", "pay", "visits"])
        with pytest.raises((ValueError, TypeError), match=r"\[7, 1\].*column 'pay'"):
            TAKE_X[name](table)
    table = pd.DataFrame({"age": X0[:, 0], "embedding": list(X0)})
    for vectors in (table, table["embedding"], table["embedding"].map(list)):
        with pytest.raises(TypeError, match="np.stack"):
            TAKE_X[name](vectors)


@each("fit", [*LABELLED[:3], ldmlt.disorder, ldmlt.select_triplets])
def test_bad_labels(fit, rng):
    for y, message in (
        (spoiled(Y0, 3, np.nan), r"y\[3\] is nan"),
        (spoiled(Y0, 3, None, object), r"y\[3\] is None"),
        (["a", "b", np.nan] * 10, r"y\[2\] is nan"),
        (np.full(30, "cat"), "one class, 'cat'"),
        (np.arange(30), "own class"),
        (spoiled(rng.normal(size=30), [0, 1], 0.5), "fit_regression"),
        (Y0[:29], r"30.*\(29,\)"),
        (2 * np.eye(3)[Y0], r"\(30, 3\).*ldmlt.fit.*0 and 1"),
        (None, "1-D"),
    ):
        with pytest.raises(ValueError, match=message):
            fit(X0, y)


@pytest.mark.parametrize("index", [30, -1, 1.5, np.nan, 2**63])
def test_bad_indices(index):
    for call in (
        lambda: ldmlt.fit_triplets(X0, [[0, 1, 2], [0, index, 2]]),
        lambda: ldmlt.update(HALF, X0, [[0, 1, 2], [0, index, 2]], rho=1, alpha=0.1),
        lambda: ldmlt.update_compressed(
            HALF, np.eye(3), X0, [[0] * 3, [0, index, 2]], rho=1, alpha=0.1
        ),
        lambda: smml.fit_pairs(X0, [[0, 1], [0, index]], [1, 0]),
    ):
        with pytest.raises(ValueError, match=r"(triplets|pairs)\[1, 1\]"):
            call()


def advice(call, pattern):
    """Return the part of a refusal that says what to do."""
    with pytest.raises((TypeError, ValueError)) as refusal:
        call()
    return re.search(pattern, str(refusal.value))[0]


@pytest.mark.parametrize("pattern", [r"X\.toarray\(\)", r"TruncatedSVD\(.*\(X\)"])
def test_the_advice_for_sparse_rows_with_a_numeric_target_works(pattern, rng):
    svd = pytest.importorskip("sklearn.decomposition").TruncatedSVD
    X = sparse.csr_matrix(rng.normal(size=(30, 300)))
    said = advice(lambda: ldmlt.fit_regression(X, X0[:, 0]), pattern)
    works(ldmlt.fit_regression, eval(said, {"X": X, "TruncatedSVD": svd}), X0[:, 0])


@each("fit", [ldmlt.fit_regression, ldmlt.fit, smml.fit])
def test_the_advice_for_several_numeric_targets_works(fit):
    for y in (X0[:, :2], X0[:, :2].tolist()):
        said = advice(lambda y=y: fit(X0, y), r"(?s)fit_regression.*\[:, j\]")
        target = eval(said[said.index("np.") :], {"np": np, "y": y, "j": 1})
        works(ldmlt.fit_regression, X0, target)


@friendly
def test_the_advice_for_series_of_several_channels_works(fit, rng):
    X = rng.normal(size=(30, 5, 3))
    said = advice(lambda: fit(X, Y0), r"X\.reshape\(.*\)")
    works(fit, eval(said, {"X": X}), Y0)


def test_rows_given_in_place_of_their_indices():
    with pytest.raises(ValueError, match="row indices"):
        smml.fit_pairs(X0, X0.reshape(15, 2, 3), np.arange(15) % 2)
    for rows in (X0.reshape(10, 3, 3), X0, X0[:, :2], [0, 1, 2]):
        with pytest.raises(ValueError, match="row indices"):
            ldmlt.fit_triplets(X0, rows)


@pytest.mark.parametrize(
    ("M", "message"),
    [
        (np.triu(np.full((3, 3), 0.2)), "symmetric"),
        (np.diag([0.5, 0.5, -0.1]), "definite"),
        (np.eye(2) / 2, r"\(3, 3\)"),
        (np.full((3, 3), np.nan), "finite"),
    ],
)
def test_bad_metrics(M, message):
    for call in (
        lambda: ldmlt.fit(X0, Y0, init=M),
        lambda: smml.fit(X0, Y0, init=M),
        lambda: ldmlt.disorder(X0, Y0, M),
        lambda: ldmlt.transform(X0, M),
        lambda: ldmlt.distances(X0, X0, M),
        lambda: smml.transform(X0, M),
        lambda: ldmlt.components(M, X=X0),
        lambda: ldmlt.update(M, X0, [], rho=1, alpha=0.1),
    ):
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ldmlt.update(np.eye(3), X0, [], rho=1, alpha=0.1), "between 0 and I"),
        (lambda: ldmlt.update(0 * HALF, X0, [], rho=1, alpha=0.1), "between 0 and I"),
        (lambda: ldmlt.update(HALF, X0, [], rho=1, alpha=1), r"alpha.*\(0, 1\)"),
        (lambda: ldmlt.update(HALF, X0, [], rho=np.nan, alpha=0.1), "rho"),
        (lambda: ldmlt.fit(X0, Y0, alpha=0), r"alpha.*\(0, 1\)"),
        (lambda: ldmlt.fit(X0, Y0, strategy="best"), "'ranking', 'dynamic'"),
        (lambda: ldmlt.fit(X0, Y0, max_iter=2.5), "max_iter"),
        (lambda: ldmlt.fit(X0, Y0, n_jobs=0), "n_jobs"),
        (lambda: ldmlt.fit(X0, Y0, random_state="a"), "random_state"),
        (lambda: ldmlt.fit(X0, Y0, init=0 * HALF), "all zero"),
        (lambda: ldmlt.fit_compressed(X0, Y0, basis=np.ones((3, 2))), "orthonormal"),
        (lambda: ldmlt.fit_compressed(X0, Y0, basis=np.eye(4)), r"\(3, l\)"),
        (lambda: ldmlt.fit_triplets(X0, []), "no rows"),
        (lambda: ldmlt.fit_triplets(X0, [[0, 1]]), r"\(m, 3\)"),
        (lambda: ldmlt.transform(X0, HALF, reduced=True), "CompressedMetric"),
        (lambda: smml.fit(X0, Y0, strategy="best"), "'nearest', 'random'"),
        (lambda: smml.fit(X0, Y0, solver="sdp"), "'batch', 'online'"),
        (lambda: smml.fit(X0, Y0, tol="small"), "tol"),
        (lambda: smml.fit_pairs(X0, [], []), "no rows"),
        (lambda: smml.fit_pairs(X0, [[0, 1]], [1, 0]), "length 1"),
        (lambda: smml.fit_pairs(X0, [[0, 1]], [1], targets=[-1]), "at least 0"),
        (lambda: smml.components(HALF, 4), "from 1 to 3"),
        (lambda: smml.cayley(np.ones((3, 2)), np.ones((3, 2)), 1), "orthonormal"),
    ],
)
def test_bad_options(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@each("fit", [f for f in FRIENDLY if f is not ldmlt.fit_compressed])
def test_too_many_columns_are_refused_before_anything_large(fit):
    X, y = np.zeros((4, 12_001)), np.arange(4) % 2

    def attempt():
        with pytest.raises(ValueError, match=r"about 1\d GiB.*12,000.*fit_compressed"):
            fit(X, y)

    assert peak_bytes(attempt) < 2**22


# ---- What a release has promised

FRIENDLY_KEYWORDS = "standardize random_state verbose callback"
SMML_KEYWORDS = "rank solver loss regularizer gamma max_iter tol block_size n_jobs"
CYCLE_KEYWORDS = f"strategy alpha max_iter tol init n_jobs {FRIENDLY_KEYWORDS}"
RELEASED = {  # the arguments that go by position, then the keywords; "!" marks a required one
    ldmlt.fit: ("X! y!", f"groups strength {CYCLE_KEYWORDS}"),
    ldmlt.fit_regression: ("X! y!", "groups strength" + CYCLE_KEYWORDS.removeprefix("strategy")),
    ldmlt.distances: ("X! Y! M!", ""),
    ldmlt.fit_triplets: ("X! triplets!", f"strength alpha max_iter init {FRIENDLY_KEYWORDS}"),
    ldmlt.fit_compressed: ("X! y!", f"groups strength rank basis {CYCLE_KEYWORDS}"),
    ldmlt.fit_stream: ("chunks!", f"strength basis alpha init n_jobs {FRIENDLY_KEYWORDS}"),
    ldmlt.components: ("M! n_components", "X"),
    ldmlt.transform: ("X! M!", "reduced"),
    ldmlt.update: ("M! X! triplets!", "rho! alpha!"),
    ldmlt.update_compressed: ("F! U! X! triplets!", "rho! alpha!"),
    ldmlt.disorder: ("X! y! M", "n_jobs"),
    ldmlt.select_triplets: ("X! y! M", "n_triplets strategy n_jobs random_state"),
    ldmlt.incremental_svd: ("chunks! rank!", ""),
    ldmlt.CompressedMetric: ("U! F! scale!", ""),
    smml.fit: ("X! y!", f"groups strategy init {SMML_KEYWORDS} {FRIENDLY_KEYWORDS}"),
    smml.fit_pairs: ("X! pairs! labels!", f"targets init {SMML_KEYWORDS} {FRIENDLY_KEYWORDS}"),
    smml.solve: (
        "Z! similar! targets!",
        SMML_KEYWORDS.replace("gamma", "gamma!") + " random_state verbose callback",
    ),
    smml.cayley: ("U! G! tau!", ""),
    smml.components: ("M! n_components", "X"),
    smml.transform: ("X! M!", ""),
}


@each("function", list(RELEASED))
def test_released_signatures_are_frozen(function):
    found = {}
    for name, parameter in inspect.signature(function).parameters.items():
        mark = "!" * (parameter.default is parameter.empty)
        found.setdefault(parameter.kind, []).append(name + mark)
    positional, keywords = RELEASED[function]
    assert found.pop(inspect.Parameter.POSITIONAL_OR_KEYWORD) == positional.split()
    assert set(found.pop(inspect.Parameter.KEYWORD_ONLY, [])) == set(keywords.split())
    assert not found


@both
def test_every_public_name_is_frozen(module):
    assert {getattr(module, name) for name in module.__all__ if name != "PAPER"} <= set(RELEASED)


def test_paper_and_the_callbacks_fields_are_frozen():
    assert ldmlt.PAPER == {"strategy": "dynamic", "max_iter": 10}
    assert smml.PAPER == {"solver": "online", "strategy": "random"}
    for module, last in ((ldmlt, "updates"), (smml, "objective")):
        seen = []
        module.fit(X0, Y0, callback=seen.append)
        assert seen[0]._fields == ("iteration", "metric", last)


def test_metrics_stored_in_format_1_keep_their_distances(tmp_path):
    U, F, scale = np.array([[0.6], [0.8]]), np.array([[5.0]]), np.array([1.0, 2.0])
    M = np.array([[2.44, 0.96], [0.96, 0.89]])  # the same metric, worked out by hand
    np.savez(tmp_path / "compressed.npz", U=U, F=F, scale=scale)
    np.save(tmp_path / "dense.npy", M)
    with np.load(tmp_path / "compressed.npz") as file:
        stored = ldmlt.CompressedMetric(**file), np.load(tmp_path / "dense.npy")
    for metric in stored:
        assert_allclose(np.asarray(metric), M)
        assert np.sum(ldmlt.transform([[1, 1]], metric) ** 2) == pytest.approx(5.25)
