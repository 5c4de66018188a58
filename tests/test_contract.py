"""What both modules promise alike about their input and their options."""

from decimal import Decimal
from enum import Enum
from functools import partial

import numpy as np
import pytest
from fits import (
    both,
    each,
    every_setting,
    friendly,
    from_pairs,
    from_stream,
    from_triplets,
    labelled,
    smml_paper,
    works,
)
from numpy.testing import assert_array_equal

import ldmlt
import smml
from conftest import (
    hidden_classes,
    nearest_rows,
    nn_error,
)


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
    with pytest.raises(TypeError, match="column 'day'.*real number"):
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
    assert_array_equal(np.asarray(fit(X, [animals[c] for c in y])), M)


@each("fit", [ldmlt.fit, smml.fit, ldmlt.fit_regression])
@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("kind", ["0-D arrays", "np.matrix"])
def test_labels_may_be_arrays_of_one_value(fit, kind):
    """Looping over a tensor gives the first kind, and a sparse column's `todense` the second."""
    X, y = whole_numbers()
    labels = list(map(np.array, y)) if kind == "0-D arrays" else np.matrix(y).T
    assert_array_equal(fit(X, labels), fit(X, y))


@every_setting
def test_units_and_origins_change_no_neighbour(fit):
    X, y = hidden_classes()
    other = (X + 1000) * np.geomspace(1e-8, 1e8, 8)
    # Over hundreds of online epochs, rounding grows into another path to the same optimum.
    options = {"callback": lambda progress: progress.iteration == 3} if fit is smml_paper else {}
    metric, other_metric = fit(X, y, **options), fit(other, y, **options)
    assert np.mean(nearest_rows(X, metric) == nearest_rows(other, other_metric)) > 0.98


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


def test_fewer_triplets_than_columns(rng):
    X, y = rng.normal(size=(6, 20)), np.zeros(6)
    M = works(lambda X, y: ldmlt.fit_triplets(X, [[0, 1, 2], [0, 2, 1], [3, 3, 3]]), X, y)
    assert np.linalg.matrix_rank(M) == 20
    works(lambda X, y: ldmlt.fit_triplets(X, [[3, 3, 3]]), X, y)


@pytest.mark.parametrize(("labels", "sign"), [([1, 1], -1), ([0, 0], 1)])
def test_a_few_pairs_of_one_kind_move_the_metric_their_way(labels, sign, rng):
    X, pairs = rng.normal(size=(6, 20)), [[0, 1], [2, 3]]
    works(lambda X, y: smml.fit_pairs(X, pairs, y), X, np.array(labels))
    M = smml.fit_pairs(X, pairs, labels, init=np.eye(20), gamma=1)
    Z = X[[0, 2]] - X[[1, 3]]
    assert sign * np.sum(Z @ (M - np.eye(20)) * Z) > 1e-6


def test_rank_is_lowered_to_what_the_data_have():
    X, y = hidden_classes(d=3)
    X = np.c_[X, X @ np.ones((3, 4))]
    assert ldmlt.fit_compressed(X, y, rank=50).U.shape == (7, 3)
    assert len(smml.components(smml.fit(X, y, rank=50))) <= 3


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
    assert out == "" and err.count("round") + err.count("batch") == 2


@friendly
def test_standardize_is_read_as_true_or_false(fit):
    X, y = whole_numbers()
    for given in (0, 2, np.True_):
        expected = fit(X, y, standardize=bool(given))
        assert_array_equal(np.asarray(fit(X, y, standardize=given)), np.asarray(expected))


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
