"""The choice of start: the columns rescaled, as they are, or whitened."""

import re
from functools import partial

import numpy as np
import pytest
from fits import (
    FRIENDLY,
    each,
    friendly,
    from_labels,
    from_pairs,
    from_triplets,
    ldmlt_paper,
    smml_paper,
)
from numpy.testing import assert_allclose

import ldmlt
import smml
from conftest import as_pairs, class_triplets, nearest_rows, nn_error, shape_of


def spectra(n, rng, d=32, size=3):
    """Four classes, under a baseline that wanders far more than they differ."""
    y = np.arange(n) % 4
    waves = np.cos(np.outer(np.arange(8), np.linspace(0, np.pi, d)))
    marks = 0.1 * rng.normal(size=(4, d))
    return marks[y] + size * rng.normal(size=(n, 8)) @ waves + 0.1 * rng.normal(size=(n, d)), y


def features(n, rng):
    """Five classes in 40 strong columns, beside 260 faint ones that rescaling would inflate."""
    y = np.arange(n) % 5
    X = 0.05 * rng.normal(size=(n, 300))
    X[:, :40] = rng.normal(size=(5, 40))[y] + 0.9 * rng.normal(size=(n, 40))
    return X, y


def chosen(fit, X, y, capsys, **options):
    fit(X, y, verbose=True, **options)
    return re.findall(r"start: (\w+)", capsys.readouterr().err)


def with_groups(X, y, **options):
    return ldmlt.fit(X, y, groups=np.arange(len(y)) // 5, **options)


def label_sets(X, y, **options):
    return ldmlt.fit(X, np.c_[y % 2, y // 2 % 2, y // 4], **options)


def low_rank(X, y, **options):
    return smml.fit(X, y, rank=4, **options)


every_fit = each("fit", [*FRIENDLY, with_groups, label_sets, low_rank])


@every_fit
@pytest.mark.parametrize(("n", "d", "size"), [(600, 32, 3), (600, 32, 60), (200, 300, 3)])
def test_a_shared_baseline_is_whitened_away(fit, n, d, size, rng):
    X, y = spectra(n + 600, rng, d, size)
    assert nn_error(X[n:], y[n:], fit(X[:n], y[:n])) < 0.2 < 0.6 < nn_error(X[n:], y[n:])


@each("fit", [ldmlt.fit_triplets, lambda X, triplets: smml.fit_pairs(X, *as_pairs(triplets))])
def test_judgements_choose_whitening_on_a_small_lead(fit, rng):
    """The classes overlap, so even whitened rows meet only 58% of random pairs."""
    y = np.arange(1200) % 4
    X = rng.normal(size=(1200, 30)) + 0.6 * rng.normal(size=(4, 30))[y]
    X += 30 * rng.normal(size=(1200, 8)) @ rng.normal(size=(8, 30))
    assert nn_error(X[600:], y[600:], fit(X[:600], class_triplets(y[:600], 3000, rng))) < 0.45


@from_labels
def test_one_hot_columns_do_not_hinder_whitening(fit, rng):
    X, y = spectra(1600, rng, d=60)
    X = np.c_[X, np.eye(3)[rng.integers(3, size=(1600, 12))].reshape(1600, -1)]
    assert nn_error(X[1000:], y[1000:], fit(X[:1000], y[:1000])) < 0.2


@every_fit
def test_few_rows_of_columns_in_one_unit_start_as_they_are(fit, rng):
    errors = []
    for _ in range(4):
        X, y = features(515, rng)
        metrics = (fit(X[:15], y[:15], standardize=standardize) for standardize in (None, True))
        errors.append([nn_error(X[15:], y[15:], M) for M in metrics])
    by_default, rescaled = np.mean(errors, axis=0)
    assert by_default < rescaled / 2


@from_labels
def test_columns_that_tell_only_among_near_rows_start_as_they_are(fit, capsys, rng):
    """The class is a product of signs, so a far classmate is no nearer than any other row."""
    signs = rng.choice([-1, 1], size=(1000, 3))
    X = rng.normal(size=(1000, 200))
    X[:, :9] = 1.5 * np.tile(signs, 3) + 0.5 * X[:, :9]
    assert chosen(fit, X, signs.prod(axis=1), capsys) == ["raw"]


@friendly
def test_verbose_names_the_start(fit, capsys, rng):
    y = np.arange(300) % 3
    tables = {"whitened": spectra(300, rng), "raw": features(30, rng)}
    tables["rescaled"] = rng.normal(size=(300, 5)) + y[:, None], y
    for name, table in tables.items():
        assert chosen(fit, *table, capsys) == [name]


@each("fit", [ldmlt.fit, ldmlt.fit_regression, ldmlt.fit_compressed, from_triplets])
def test_a_strength_of_0_gives_the_chosen_start(fit, rng):
    X, y = features(30, rng)
    assert_allclose(shape_of(np.asarray(fit(X, y, strength=0))), np.eye(300) / 300, atol=1e-9)
    X, y = spectra(600, rng)
    variances = np.linalg.eigvalsh(np.cov(ldmlt.transform(X, fit(X, y, strength=0)).T))
    assert variances[-1] < 5 * np.median(variances)


@each("fit", [ldmlt.fit, smml.fit, from_triplets, from_pairs])
def test_false_and_init_leave_no_choice(fit, capsys, rng):
    for options in {"standardize": False}, {"init": np.eye(32)}:
        assert chosen(fit, *spectra(200, rng), capsys, **options) == []


@each("fit", [ldmlt_paper, smml_paper])
def test_the_papers_start_from_z_scores(fit, rng):
    X, y = features(30, rng)
    options = {"callback": lambda progress: True}
    assert_allclose(fit(X, y, **options), fit(X, y, standardize=True, **options))


@friendly
@pytest.mark.parametrize("table", [partial(features, 60), partial(spectra, 200)])
def test_true_is_free_of_units(fit, table, rng):
    X, y = table(rng)
    other = X * 2.0 ** rng.integers(-9, 9, size=X.shape[1])
    neighbours = (nearest_rows(A, fit(A, y, standardize=True)) for A in (X, other))
    assert np.mean(np.equal(*neighbours)) > 0.95


@friendly
def test_a_table_in_mixed_units_never_starts_raw(fit, capsys, rng):
    """Not even where the one column that tells the class happens to be the largest."""
    y = np.arange(60) % 3
    X = rng.normal(size=(60, 40))
    X[:, 0] = 1000 * (y + 0.2 * X[:, 0])
    assert chosen(fit, X, y, capsys) == ["rescaled"]


@pytest.mark.parametrize("d", [4, 20])
def test_few_ordinary_rows_seldom_leave_the_rescaled_start(d, capsys, rng):
    y = np.arange(30) % 3
    tables = rng.normal(size=(40, 30, d)) + 0.3 * y[:, None]
    starts = [chosen(ldmlt.fit, X, y, capsys) for X in tables]
    assert starts.count(["rescaled"]) >= 30


@from_labels
def test_a_constant_column_has_no_weight_in_a_raw_start(fit, rng):
    X, y = features(30, rng)
    weights = fit(np.c_[X, np.full(30, 7.0)], y).diagonal()
    assert weights[-1] < 1e-50 * weights[0]


@pytest.mark.filterwarnings("ignore:even after learning")
def test_mined_triplets_do_not_choose_a_start(capsys, rng):
    X, y = spectra(400, rng)
    ldmlt.fit_triplets(X, ldmlt.select_triplets(X, y), verbose=True)
    assert "start" not in capsys.readouterr().err
