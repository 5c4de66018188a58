"""Input that is refused or warned of. The message names the argument and the cause."""

import inspect
import re

import numpy as np
import pytest
from fits import (
    FRIENDLY,
    LABELLED,
    each,
    friendly,
    from_labels,
    from_stream,
    labelled,
    name_of,
    ranking,
    works,
)
from scipy import sparse

import ldmlt
import smml
from conftest import (
    hidden_classes,
    peak_bytes,
)

X0, Y0 = hidden_classes(n=30, d=3)
HALF = np.eye(3) / 2
TAKE_X = {
    **{name_of(f): lambda X, f=f: f(X, Y0) for f in FRIENDLY},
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


# ---- Input that is refused


@pytest.mark.parametrize("name", TAKE_X)
def test_bad_rows(name):
    for X, message in (
        (spoiled(X0, np.s_[4:, 2], np.nan), r"[XZ]\[4, 2\] is nan"),
        (spoiled(X0, (5, 1), -np.inf, np.float32), r"[XZ]\[5, 1\] is -inf"),
        (spoiled(X0, (5, 1), None, object), r"[XZ]\[5, 1\] is (None|nan)"),
        (spoiled(X0, (5, 1), "1.5", object), r"[XZ]\[5, 1\] is the text '1.5'"),
        (np.ma.masked_equal(X0, X0[2, 1]), r"[XZ]\[2, 1\] is (masked|nan)"),
        (X0.astype(str), "text"),
        (spoiled(X0, (17, 1), "#DIV/0!", str), r"[XZ]\[17, 1\] is the text '#DIV/0!'"),
        (
            spoiled(X0.astype(str), (9, 2), "1,5", object).tolist(),
            r"[XZ]\[9, 2\] is the text '1,5'",
        ),
        (X0 + 1j, r"[XZ]\[0, 0\] is .*j.*real number"),
        (X0[:, 0], r"2-D.*\(30,\)"),
        (X0[:, :, None], "2-D"),
        ([[1, 2], [3]], "rows of one length|inhomogeneous"),
        (X0[:0], "empty|length 0"),
        (X0[:, :0], "empty"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            TAKE_X[name](X)
    if name in TAKE_SPARSE:
        with pytest.raises(ValueError, match=r"X\[4, 2\] is nan"):
            TAKE_X[name](sparse.csc_matrix(spoiled(X0, (4, 2), np.nan)))
    else:
        with pytest.raises(TypeError, match="[XZ] is sparse.*toarray"):
            TAKE_X[name](sparse.csr_matrix(X0))


@pytest.mark.parametrize("name", TAKE_X)
def test_a_tables_bad_cell_is_named_by_its_column(name):
    pd = pytest.importorskip("pandas")
    for value, dtype in ((np.nan, float), (None, object)):
        table = pd.DataFrame(spoiled(X0, (7, 1), value, dtype), columns=["age", "pay", "visits"])
        with pytest.raises((ValueError, TypeError), match=r"\[7, 1\].*column 'pay'"):
            TAKE_X[name](table)
    with pytest.raises(TypeError, match=r"[XZ]\[7, 1\] is the text 'n/a'"):
        TAKE_X[name](pd.DataFrame(spoiled(X0, (7, 1), "n/a", object)))
    for column, shown in (
        (["01", "02"] * 15, r"\[0, 2\] is the text '01'"),
        (pd.date_range("2020", periods=30), r"\[0, 2\] is 2020-01-01"),
        (pd.Series([1.0, pd.NA] * 15, dtype=object), r"\[1, 2\] is <NA>"),
    ):
        with pytest.raises(TypeError, match=f"{shown}.*column 'seen'") as caught:
            TAKE_X[name](pd.DataFrame(X0[:, :2]).assign(seen=column))
        assert "stack" not in str(caught.value)
    table = pd.DataFrame({"age": X0[:, 0], "embedding": list(X0)})
    for vectors in (table, table["embedding"], table["embedding"].map(list)):
        with pytest.raises(TypeError, match="np.stack"):
            TAKE_X[name](vectors)


@from_labels
def test_a_gap_in_a_table_of_one_nullable_dtype_is_named(fit):
    table = pytest.importorskip("pandas").DataFrame(spoiled(X0, (7, 1), np.nan)).convert_dtypes()
    with pytest.raises(ValueError, match=r"X\[7, 1\]"):
        fit(table, Y0)


@each("fit", [ldmlt.fit, smml.fit, ldmlt.fit_regression])
def test_a_missing_date_is_a_missing_label(fit):
    for unit in ("D", "ns"):
        with pytest.raises((ValueError, TypeError), match=r"y\b"):
            fit(X0, spoiled(Y0, 3, "NaT", f"datetime64[{unit}]"))


@from_labels
def test_a_column_of_vectors_is_refused_as_labels(fit):
    y = pytest.importorskip("pandas").Series(list(np.eye(3)[Y0]))
    with pytest.raises((ValueError, TypeError), match="y must"):
        fit(X0, y)


def test_a_chunk_with_labels_but_no_rows_is_refused():
    with pytest.raises(ValueError, match="chunk 0"):
        ldmlt.fit_stream([(X0[:0], Y0), (X0, Y0)])


@each("fit", [*LABELLED[:3], ldmlt.disorder, ldmlt.select_triplets])
def test_bad_labels(fit, rng):
    for y, message in (
        (spoiled(Y0, 3, np.nan), r"y\[3\] is nan"),
        (spoiled(Y0, 3, None, object), r"y\[3\] is None"),
        (["a", "b", np.nan] * 10, r"y\[2\] is nan"),
        (np.full(30, "cat"), "one class.*'cat'"),
        (np.arange(30), "own class"),
        (spoiled(rng.normal(size=30), [0, 1], 0.5), "fit_regression"),
        (Y0[:29], r"30.*\(29,\)"),
        (2 * np.eye(3)[Y0], "y .*0 and 1"),
        (iter(Y0), "y must be a 1-D array or list.*iterator"),
        (None, "1-D"),
    ):
        with pytest.raises(ValueError, match=message):
            fit(X0, y)


@each("fit", [ldmlt.fit, ranking, ldmlt.fit_regression, ldmlt.fit_compressed, smml.fit])
def test_bad_groups(fit):
    X, y = hidden_classes(n=30)
    for groups, message in (
        (np.zeros(30), "two groups"),
        (y, "no class lies in two"),
        (np.arange(29), r"groups.*length 30"),
        (["a", "b", None] * 10, r"groups\[2\] is None"),
    ):
        with pytest.raises(ValueError, match=message):
            fit(X, y, groups=groups)
    if fit is not ldmlt.fit_regression:
        with pytest.raises(ValueError, match="'random' takes no groups"):
            fit(X, y, groups=np.arange(30), strategy="random")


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
        with pytest.raises(ValueError, match=r"(triplets|pairs)\[1, 1\] is .*(to 29|finite)"):
            call()


def test_small_integers_index_a_table_that_is_longer_than_their_range():
    X, y = hidden_classes(n=360)
    triplets = ldmlt.select_triplets(X[:200], y[:200], strategy="random")
    small = triplets.astype(np.uint8)
    assert np.array_equal(ldmlt.fit_triplets(X, small), ldmlt.fit_triplets(X, triplets))


PAIRS = np.arange(30).reshape(15, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ldmlt.transform(X0[0], HALF), r"X's shape .*one row use reshape\(1, -1\)"),
        (lambda: ldmlt.distances(X0, X0[0], HALF), r"Y's shape .*one row use reshape\(1, -1\)"),
        (lambda: ldmlt.transform(X0, np.ones(3)), r"M's shape must be 2-D, and not empty; got"),
        (lambda: smml.fit_pairs(X0, X0[PAIRS], Y0[:15]), r"pairs must be \(m, 2\) row indices"),
        (lambda: ldmlt.fit_triplets(X0, zip(Y0, Y0, Y0, strict=True)), "triplets .*list.*a zip"),
        (lambda: smml.fit_pairs(X0, PAIRS, [1] * 15, targets=1.0), r"\(near, far\).*got 1.0$"),
        (lambda: smml.fit_pairs(X0, PAIRS, [1] * 9), r"labels must be of length 15; got \(9,\)$"),
        (lambda: ldmlt.fit(X0, Y0, groups=Y0[:9]), r"groups must be of length 30; got \(9,\)$"),
        (lambda: ldmlt.fit(X0, Y0, groups=X0), r"groups\[0\] holds several values$"),
        (lambda: smml.fit(X0, Y0, regularizer=np.sum), r"regularizer.*pair \(value, gradient\)"),
        (lambda: ldmlt.fit(X0, Y0, max_iter=0), "max_iter must be an integer of at least 1; got 0"),
        (lambda: smml.fit(X0, Y0, gamma=0), "gamma must be above 0; got 0"),
        (lambda: ldmlt.transform(X0, 1 - 2 * HALF), "M .*semidefinite.* the eigenvalue -1$"),
        (lambda: ldmlt.transform(X0, np.tri(3)), r"M .*symmetric.* entry \[0, 1\] differs"),
        (lambda: ldmlt.update(4 * HALF, X0, [], rho=1, alpha=0.1), "eigenvalues run from 2 to 2$"),
    ],
)
def test_an_error_gives_only_advice_that_fits(call, message):
    with pytest.raises((ValueError, TypeError), match=message) as caught:
        call()
    assert not re.search(r"len\(X\)|tags|\binf\b|array\(", str(caught.value))


@each("fit", [ldmlt.fit_regression, ldmlt.fit, smml.fit])
def test_several_numeric_targets_are_pointed_to_fit_regression(fit):
    for y in (X0[:, :2], X0[:, :2].tolist()):
        with pytest.raises(ValueError, match="fit_regression"):
            fit(X0, y)


@from_labels
@pytest.mark.parametrize("kind", [int, str])
def test_coarse_and_fine_classes_are_told_to_pick_one_column(fit, kind):
    y = np.c_[Y0 // 2, Y0].astype(kind)
    for given in (y, y.tolist()):
        with pytest.raises(ValueError, match="coarse and fine classes, pass one column"):
            fit(X0, given)


@friendly
def test_the_advice_for_series_of_several_channels_works(fit, rng):
    X = rng.normal(size=(30, 5, 3))
    with pytest.raises(ValueError, match=re.escape("X.reshape(len(X), -1)")):
        fit(X, Y0)
    works(fit, X.reshape(len(X), -1), Y0)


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
        with pytest.raises(ValueError, match=r"12,000.*fit_compressed"):
            fit(X, y)

    assert peak_bytes(attempt) < 2**22


# ---- Labels that get a warning


@each("fit", [*LABELLED, ldmlt.disorder])
@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (" red oak ", "' red oak '"),
        ("Red Oak", "'Red Oak'"),
        ("red\N{NO-BREAK SPACE}oak", r"red\\xa0oak"),
        (7, r"\b7\b.*type"),
        ("7.0", "'7.0'"),
        (" ", "' '.*no label"),
        ("nan", "'nan'.*no label"),
    ],
)
def test_odd_labels_get_one_warning(fit, odd, message):
    y = [odd, odd, *["red oak", "7"] * 14]
    with pytest.warns(UserWarning, match=message) as caught:
        fit(X0, y)
    caller = inspect.getfile(fit) if fit in (from_stream, ranking) else __file__
    assert [warning.filename for warning in caught] == [caller]


@labelled
@pytest.mark.parametrize("dtype", [float, object, str])
def test_a_target_with_repeated_fractions_gets_one_warning(fit, dtype):
    X, _ = hidden_classes()
    with pytest.warns(UserWarning, match="fit_regression") as caught:
        fit(X, np.round(X[:, 0], 1).astype(dtype))
    assert len(caught) == 1


@labelled
def test_mostly_minus_one_beside_other_classes_gets_a_warning(fit):
    X, y = hidden_classes()
    with pytest.warns(UserWarning, match="mostly -1.*no label"):
        fit(X, np.where(np.arange(300) < 100, y, -1))
    fit(X, np.where(y == 0, 1, -1))  # two classes; the tests' settings make such a warning an error
    fit(X, y - 1)
