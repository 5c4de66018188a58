"""A fit goes on while its cycles agree, and on a large table keeps as much as they agree on."""

import re
from functools import partial

import numpy as np
import pytest
from fits import each, from_labels

import ldmlt
import smml
from conftest import assert_near, chunked, hidden_classes, nn_error, vote_error

NEVER_AGREED = "the steps on different samples never agreed"


def ledger(n, gap=0.04):
    """The class shows only in what is left of two large amounts, which takes many steps to find."""
    rng = np.random.default_rng(0)
    y = rng.integers(4, size=n)
    X = rng.normal(size=(n, 6))
    X[:, 1] = X[:, 0] + gap * (y + 0.1 * X[:, 1])
    return X, y


def error_on_new_rows(fit, n):
    """Whitening would do the cycles' work, so it is switched off."""
    X, y = ledger(n + 1000)
    return nn_error(X[n:], y[n:], fit(X[:n], y[:n], standardize=False))


def crowd(rng, classes=1000, each=20, d=32):
    """Very many round classes, for which the start is the best metric; and 1,000 new rows."""
    y = np.arange(classes * each + 1000) % classes
    X = rng.normal(size=(classes, d))[y] + rng.normal(size=(len(y), d)) * (d / 32) ** 0.25
    return X[1000:], y[1000:], partial(vote_error, X[1000:], y[1000:], X[:1000], y[:1000])


def rounds(fit, X, y, **options):
    seen = []
    fit(X, y, callback=seen.append, **options)
    return len(seen)


def in_chunks(X, y, **options):
    return ldmlt.fit_stream(chunked(X, y, 1000), **options)


FITS = {
    "classes": ldmlt.fit,
    "a strength": partial(ldmlt.fit, strength=1),
    "ranking": partial(ldmlt.fit, strategy="ranking"),
    "regression": ldmlt.fit_regression,
    "label sets": lambda X, y, **options: ldmlt.fit(X, np.c_[y % 2, y // 2], **options),
    "groups": partial(ldmlt.fit, groups=np.arange(8000) // 50),
    "compressed": ldmlt.fit_compressed,
    "stream": in_chunks,
    "smml": smml.fit,
    "smml at rank 2": partial(smml.fit, rank=2),
}

# ---- The length


@pytest.mark.filterwarnings(f"error:{NEVER_AGREED}")
@pytest.mark.parametrize("name", FITS)
def test_a_fit_goes_on_while_its_cycles_agree(name):
    assert error_on_new_rows(FITS[name], 8000) < 0.1


@pytest.mark.parametrize(("fit", "gap"), [(ldmlt.fit, 0.02), (smml.fit, 0.008)])
def test_cycles_that_agree_are_not_counted_as_stalls(fit, gap):
    """Five cycles that all stalled would end the fit far from this."""
    X, y = ledger(9000, gap)
    assert nn_error(X[8000:], y[8000:], fit(X[:8000], y[:8000], standardize=False)) < 0.2


@from_labels
def test_a_fit_ends_once_its_cycles_stop_agreeing(fit, rng):
    """The rows would bear 78 cycles."""
    X, y, _ = crowd(rng)
    assert 4 < rounds(fit, X, y, max_iter=200) < 18


@from_labels
def test_max_iter_trades_accuracy_for_time(fit):
    short, long = (error_on_new_rows(partial(fit, max_iter=count), 8000) for count in (2, 40))
    assert short > 0.3 and long < 0.1


def test_a_max_iter_above_the_default_lets_a_gaining_fit_go_on():
    X, y = ledger(9000)
    fit = partial(ldmlt.fit, X[:8000], y[:8000], standardize=False, alpha=0.1)
    usual, long = (nn_error(X[8000:], y[8000:], fit(max_iter=count)) for count in (None, 150))
    assert long < usual / 2


def test_the_rows_that_have_a_classmate_limit_the_cycles():
    """Tiny steps on the same rows always agree."""

    def cycles(n, lone=0):
        X, y = hidden_classes(n + lone)
        y[n:] = 3 + np.arange(lone)
        return rounds(ldmlt.fit, X, y, alpha=1e-3, strength=1, max_iter=100)

    assert [cycles(100), cycles(640), cycles(1088), cycles(640, lone=400)] == [4, 10, 17, 10]


def test_a_small_table_gets_no_smml_cycle():
    assert rounds(smml.fit, *hidden_classes(300)) < rounds(smml.fit, *hidden_classes(1200)) - 2


@from_labels
def test_later_samples_show_detail_that_is_finer_than_the_first(fit, rng):
    """The class is a stripe of column 0, far narrower than the gaps among a thousand rows."""
    X = rng.random((64_000, 2))
    y = (X[:, 0] * 120).astype(int) % 3
    assert nn_error(X[:4000], y[:4000], fit(X[4000:], y[4000:])) < 0.25


def test_the_samples_of_ranking_do_not_grow(monkeypatch, rng):
    """Their anchors' nearest classmates would no longer be typical ones."""
    sizes, search = [], ldmlt._near_triplets
    monkeypatch.setattr(
        ldmlt, "_near_triplets", lambda E, *rest: sizes.append(len(E)) or search(E, *rest)
    )
    X, y = rng.normal(size=(8000, 8)), np.arange(8000) % 10
    assert rounds(ldmlt.fit, X, y, strategy="ranking", standardize=False) < 32  # so it stalled
    assert max(sizes) == 40


def test_a_fit_that_ends_by_itself_does_not_ask_for_a_higher_max_iter(rng):
    X, y, _ = crowd(rng)
    assert rounds(ldmlt.fit, X, y, tol=0) < 32  # a RuntimeWarning is an error here


def test_a_low_rank_does_not_lengthen_a_fit_to_wide_rows():
    assert rounds(ldmlt.fit_compressed, *hidden_classes(2000, 200), rank=2) == 4


@from_labels
@pytest.mark.parametrize("max_iter", [32, 150])
def test_a_long_fit_leaves_dependent_columns_a_semidefinite_metric(fit, max_iter):
    X, y = ledger(6000)
    X = np.c_[X, X[:, 0] - X[:, 1], X[:, 2] + X[:, 3], X[:, 2]]
    M = fit(X, y, max_iter=max_iter)
    root = np.sqrt(M.diagonal())
    least = np.linalg.eigvalsh(M / root / root[:, None])[0]
    assert least > (1e-13 if fit is ldmlt.fit else -1e-13)
    assert nn_error(X[:1000], y[:1000], M) < 0.1


# ---- How much is kept


@each("fit", [ldmlt.fit, in_chunks, smml.fit])
def test_where_the_cycles_never_agree_the_start_is_kept_with_a_warning(fit, rng):
    X, y, error = crowd(rng)
    with pytest.warns(UserWarning, match=f"{NEVER_AGREED}.*little was learned") as caught:
        M = fit(X, y)
    assert [warning.filename for warning in caught] == [__file__]
    assert error(M) < error(np.eye(32)) + 0.03
    assert np.linalg.cond(M) < 2


@pytest.mark.filterwarnings(f"error:{NEVER_AGREED}")
@pytest.mark.parametrize(("fit", "insist"), [(ldmlt.fit, "strength"), (smml.fit, "gamma")])
def test_a_strength_or_a_gamma_overrides_the_agreement(fit, insist, capsys, rng):
    X, y, _ = crowd(rng)
    with pytest.warns(UserWarning, match=insist):
        cautious = fit(X, y, standardize=False, verbose=True)
    assert float(re.search(r"agreement (\S+):", capsys.readouterr().err)[1]) < 0
    insisted = fit(X, y, standardize=False, **{insist: 1 if fit is ldmlt.fit else 400})
    assert np.log(np.linalg.cond(insisted)) > 3 * np.log(np.linalg.cond(cautious))


def test_smml_is_protected_on_a_large_table_with_few_rows_for_each_column(rng):
    X, y, error = crowd(rng, each=6, d=200)
    assert error(smml.fit(X, y)) < error(np.eye(200)) + 0.03


def test_a_large_table_keeps_its_init_by_the_check(capsys):
    X, y = hidden_classes(6000)
    ldmlt.fit(X, y, init=np.eye(8), verbose=True)
    assert "check" in capsys.readouterr().err


# ---- SMML's last problem


def test_smmls_last_problem_starts_from_the_mean_of_the_cycles(monkeypatch):
    """With no gamma left for it, the last problem stays at its start."""
    solve, seen = smml._picking_rounds, []

    def with_no_gamma(E, labels, growth, gamma, *rest):
        return solve(E, labels, growth, 1e-9, *rest)

    monkeypatch.setattr(smml, "_picking_rounds", with_no_gamma)
    M = smml.fit(*ledger(4000), standardize=False, max_iter=12, callback=seen.append)
    before, mean = (progress.metric for progress in seen[4:6])
    assert_near(M, mean, 1e-6)
    assert np.linalg.norm(mean - before) > 0.01 * np.linalg.norm(mean)


def test_a_callers_own_regularizer_keeps_smml_near_its_init():
    def stiff(w):
        return 1e9 * np.sum((w - 1) ** 2), 2e9 * (w - 1)

    assert np.linalg.cond(smml.fit(*ledger(5000), init=np.eye(6), regularizer=stiff)) < 1.1


def test_a_short_smml_fit_still_reaches_the_callers_problem():
    M = smml.fit(*ledger(5000), regularizer="trace", gamma=10, max_iter=20)
    assert len(smml.components(M)) < 6
