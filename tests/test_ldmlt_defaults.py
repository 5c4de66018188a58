"""LDMLT's default strategies: the block step against its twin, and what they learn."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.linalg import expm, null_space, sqrtm

import ldmlt
from conftest import (
    assert_near,
    class_triplets,
    clumped_classes,
    embedded,
    hidden_classes,
    missed_precision,
    naive_distances,
    nn_error,
    orthonormal,
    peak_bytes,
    random_metric,
    shape_of,
    wrong_labels,
)

# ---- Options


@pytest.mark.parametrize(
    "learn",
    [
        partial(ldmlt.fit, strength=1),
        partial(ldmlt.fit_compressed, strength=1),
        lambda X, y, **options: ldmlt.fit(X, y, **ldmlt.PAPER, **options),
        lambda X, y, **options: ldmlt.fit_stream([(X, y)], strength=1, **options),
        lambda X, y, **options: ldmlt.fit_triplets(
            X, ldmlt.select_triplets(X, y), strength=1, init=np.eye(8), max_iter=2, **options
        ),
    ],
    ids=["fit", "fit_compressed", "PAPER", "fit_stream", "fit_triplets"],
)
def test_a_smaller_alpha_moves_the_metric_less(learn):
    X, y = hidden_classes()
    metrics = [np.asarray(learn(X, y, alpha=a, standardize=False)) for a in (1e-5, 1e-4, 1e-3)]
    moves = np.log([np.linalg.cond(M) for M in metrics])
    assert (moves[1:] > 1.5 * moves[:-1]).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("strategy", ["nearest", "dynamic", "random"])
def test_settling_in_the_last_cycle_is_no_cause_for_a_warning(strategy):
    seen = []
    ldmlt.fit(*hidden_classes(), strategy=strategy, tol=100, max_iter=2, callback=seen.append)
    assert len(seen) == 2


def test_fit_stops_when_the_total_disorder_settles():
    X, y = hidden_classes(n=1100)
    X[:, 1] += 0.5 * X[:, 2] ** 3  # so that some disorder stays
    seen = []
    ldmlt.fit(X, y, tol=0.01, max_iter=200, strength=1, callback=seen.append)
    taus = np.array([ldmlt.disorder(X, y, progress.metric).sum() for progress in seen])
    changes = np.abs(np.diff(taus)) / taus[:-1]
    assert changes[-1] <= 0.0101 and (changes[:-1] > 0.0099).all()
    with pytest.warns(RuntimeWarning, match="raise max_iter") as caught:
        ldmlt.fit(X, y, tol=0, max_iter=2)
    assert [warning.filename for warning in caught] == [__file__]


def test_memory_grows_far_slower_than_the_table():
    X, y = hidden_classes(n=400_000, d=50)
    ldmlt.fit(X[:99], y[:99])
    assert peak_bytes(lambda: ldmlt.fit(X, y, max_iter=2)) < X.nbytes / 2


def test_fit_triplets_learns_a_hidden_metric(rng):
    X, truth = rng.normal(size=(300, 8)), random_metric(8, rng, 0, 1)
    D = naive_distances(X, np.linalg.matrix_power(truth, 8))
    i, j, k = rng.integers(300, size=(3, 6000))
    triplets = np.where((D[i, j] < D[i, k])[:, None], np.c_[i, j, k], np.c_[i, k, j])

    def wrong(M):
        learned, (i, j, k) = naive_distances(X, M), triplets[3000:].T
        return np.mean(learned[i, j] > learned[i, k])

    few, default = (wrong(ldmlt.fit_triplets(X, triplets[:3000], max_iter=k)) for k in (1, None))
    assert few < 0.7 * wrong(None) and default < 0.7 * few


# ---- The block step

# The twin has constants of its own, so that it notices when one of the module's is switched off.
NEIGHBOURS, NEAR_COPY = 9, 0.03
MARGIN, SOFTNESS, LEAST_UNIT, DOUBT = 0.3, 0.33, 0.2, 0.01
FLOOR, FLOOR_SHARE = 0.015, 0.08
STEPS, CYCLES, RECENCY = 2, 4, 4


def naive_block(E, y, groups=None):
    """Yield each row with its nearest classmates, near copies aside, and its nearest others."""
    for i, D in enumerate(naive_distances(E)):
        order = np.argsort(D)
        order = order if groups is None else order[groups[order] != groups[i]]
        others = order[y[order] != y[i]][:NEIGHBOURS]
        no_copy = D[order] > NEAR_COPY * D[others].mean()
        own = order[(y[order] == y[i]) & no_copy][:NEIGHBOURS]
        if len(own) < NEIGHBOURS or D[own[0]] <= D[others[-1]]:  # or its label looks wrong
            yield i, own, others


def soft_margin(P, Q, scale):
    """Return the votes of the similar and the dissimilar rows."""
    width = SOFTNESS * scale
    return np.exp(-P / width), np.exp((MARGIN * scale - Q) / width)


def anchor_unit(P, Q):
    return max(min(P.mean(), Q.mean()), LEAST_UNIT * Q.mean())


def naive_scatters(E, block, unit_of):
    """Sp and Sq, summed one triplet at a time."""
    Sp = Sq = 0
    for i, own, others in block:
        ps, qs = E[i] - E[own], E[i] - E[others]
        P, Q = np.sum(ps**2, axis=1), np.sum(qs**2, axis=1)
        scale = unit_of(P, Q)
        a, b = soft_margin(P, Q, scale)
        right = a.sum() / (a.sum() + b.sum())
        slope = right * (1 - right) / (right + DOUBT)
        for p, share_p in zip(ps, a / a.sum(), strict=True):
            for q, share_q in zip(qs, b / b.sum(), strict=True):
                Sp += slope * share_p * share_q * np.outer(p, p) / scale
                Sq += slope * share_p * share_q * np.outer(q, q) / scale
    return Sp, Sq


def naive_block_step(M, X, block, alpha, evidence=1, unit_of=anchor_unit):
    """Take one block step from M, with explicit roots and a true exponential."""
    root = sqrtm(M)
    Sp, Sq = evidence * np.array(naive_scatters(X @ root, block, unit_of))
    Sp *= np.trace(Sq) / np.trace(Sp)
    floor = FLOOR + FLOOR_SHARE * np.trace(Sq) / len(M)
    S = (Sp + Sq) / 2 + floor * np.eye(len(M))
    R = np.linalg.inv(sqrtm(S))
    step = expm(-2 * alpha * R @ (Sp - Sq) @ R)
    return root @ step @ root * np.trace(S) / np.trace(step @ S)


@pytest.fixture
def true_exponential(monkeypatch):
    monkeypatch.setattr(ldmlt, "_PARTS", 2**20)


@pytest.mark.parametrize("alpha", [0.05, 0.9])
@pytest.mark.parametrize(("n", "d"), [(48, 2), (50, 5), (14, 3)])
def test_the_cycles_are_naive_steps_and_the_mean_of_their_inverses(
    n, d, alpha, true_exponential, rng
):
    y = np.arange(n) % 3
    X = rng.normal(size=(n, d))
    X[:, 0] += 1.5 * y
    X[3] = X[0] + 0.001  # a near copy
    start = np.eye(d) + 0.3 * (1 - np.eye(d))
    M, inverses = start, 0
    for cycle in range(1, CYCLES + 1):
        block = [triplets for triplets in naive_block(embedded(X, M), y) if len(triplets[1])]
        for _ in range(STEPS):
            M = naive_block_step(M, X, block, alpha)
        inverses += np.prod(np.arange(cycle, cycle + RECENCY - 1)) * np.linalg.inv(M)
    got = ldmlt.fit(X, y, init=start, alpha=alpha, strength=1)
    assert_allclose(shape_of(got), shape_of(np.linalg.inv(inverses)), atol=2e-4)
    assert np.abs(shape_of(got) - shape_of(start)).max() > 0.005


def test_given_triplets_take_the_same_step(true_exponential, rng):
    X, y = hidden_classes(n=60)
    X[:, 2] += 2 * y  # or they might pass for mined, and be drawn anew
    triplets, M = class_triplets(y, 80, rng), np.eye(8)
    for _ in range(3):
        block = [(i, [j], [k]) for i, j, k in triplets]
        M = naive_block_step(M, X, block, 0.3, 1 / NEIGHBOURS, lambda P, Q: (P + Q) / 2)
    got = ldmlt.fit_triplets(X, triplets, alpha=0.3, max_iter=3, init=np.eye(8), strength=1)
    assert_allclose(shape_of(got), shape_of(M), atol=1e-5)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_the_compressed_forms_weights_are_naive_steps_on_the_diagonal(container, rng):
    y = np.arange(60) % 3
    X = rng.normal(size=(60, 5)) + np.outer(y, [1.5, 0.5, 0, 0, 0])
    X /= X.std(axis=0)
    squared_weights = np.ones(5)
    for _ in range(4):
        E = X * np.sqrt(squared_weights)
        Sp, Sq = map(np.diagonal, naive_scatters(E, naive_block(E, y), anchor_unit))
        Sp = Sp * Sq.sum() / Sp.sum()
        S = (Sp + Sq) / 2
        squared_weights *= np.exp(0.5 * (Sq - Sp) / (S + 2 * S.mean()))
    assert_allclose(ldmlt.fit_compressed(container(X), y).scale ** -2, squared_weights, rtol=1e-3)
    assert squared_weights[0] > 1.3


def test_a_step_in_a_few_parts_is_near_the_exponential(monkeypatch):
    X, y = hidden_classes()
    M = ldmlt.fit(X, y, max_iter=1, strength=1)
    monkeypatch.setattr(ldmlt, "_PARTS", 2**20)
    assert_near(M, ldmlt.fit(X, y, max_iter=1, strength=1), 0.05)


def test_the_weights_are_the_slopes_of_the_soft_loss(rng):
    D = rng.uniform(1, 3, size=(20, 2, NEIGHBOURS))
    D[:5, 0] /= 20  # anchors of a tight class,
    D[5:10, 0] *= 3  # and hopeless ones
    by_kind = np.moveaxis(D, 0, 2)
    weights, _ = ldmlt._weigh_triplets(by_kind, by_kind > 0)
    weights = np.moveaxis(weights, 2, 0)

    def loss(moved):
        """An anchor's scale stays as it is at D."""
        total = 0
        for first, now in zip(D, moved, strict=True):
            a, b = (votes.sum() for votes in soft_margin(*now, anchor_unit(*first)))
            total -= np.log(a / (a + b) + DOUBT)
        return SOFTNESS * total

    move = 1e-6 * rng.normal(size=D.shape)
    change = (loss(D + move) - loss(D - move)) / 2
    assert np.sum(weights * move * [[1], [-1]]) == pytest.approx(change, rel=1e-5)


def test_each_cycle_draws_a_new_sample():
    X, y = hidden_classes(n=20_000)
    seen = []
    ldmlt.fit(X, y, alpha=1e-9, strength=1, max_iter=8, callback=seen.append)  # M stays as it is
    assert len({progress.updates for progress in seen}) > 3


@pytest.mark.parametrize("groups", [None, np.arange(60) // 15], ids=["plain", "groups"])
def test_updates_counts_the_anchors_that_miss_their_margin(groups):
    X, y = hidden_classes(n=60)
    X[:, 1] += y
    D, missed = naive_distances(X), 0
    for i, own, others in naive_block(X, y, groups):
        pro, contra = soft_margin(D[i, own], D[i, others], anchor_unit(D[i, own], D[i, others]))
        missed += contra.sum() > pro.sum()
    still, learning = [], []
    fit = partial(ldmlt.fit, X, y, groups=groups, standardize=False, strength=1)
    fit(alpha=1e-9, callback=still.append)
    fit(callback=learning.append)
    assert len(y) > still[0].updates == missed > learning[-1].updates


def test_with_fewer_rows_than_columns_only_their_span_is_learned(rng):
    y = np.arange(30) % 3
    X = rng.normal(size=(30, 70)) + y[:, None] * rng.normal(size=70) / 3
    M = ldmlt.fit(X, y, standardize=False)
    rest = null_space(X - X.mean(axis=0))
    assert_allclose(M @ rest, rest, atol=1e-6)
    assert nn_error(X, y, M) < nn_error(X, y) / 2


def test_a_high_max_iter_does_not_make_a_small_table_overfit(rng):
    X, y, error = wrong_labels(300, rng)
    usual, long = (ldmlt.fit(X, y, max_iter=cycles, strength=1) for cycles in (None, 100))
    assert np.linalg.cond(long) < 1.5 * np.linalg.cond(usual)
    assert error(long) < error() + 0.04


# ---- strategy="ranking"


@pytest.mark.parametrize(
    "fit",
    [
        ldmlt.fit,
        partial(ldmlt.fit, groups=np.arange(1500) // 100),
        partial(ldmlt.fit, init=np.eye(6)),
        lambda X, y, **options: ldmlt.fit_compressed(sparse.csr_array(X), y, **options),
        lambda X, y, **options: ldmlt.fit(X, np.c_[np.eye(y.max() + 1)[y], y < 1], **options),
    ],
    ids=["plain", "groups", "init", "sparse", "label sets"],
)
@pytest.mark.parametrize("classes", [2, 8])
def test_ranking_puts_the_whole_class_first_where_nearest_does_not(fit, classes, rng):
    y = np.arange(1500) % classes
    X = clumped_classes(y, rng)
    nearest, ranking = (
        missed_precision(X, y, fit(X, y, strategy=name)) for name in ("nearest", "ranking")
    )
    assert ranking < nearest / 2


# ---- Wide rows


def wide_rows(n, rng, d=600):
    """Five classes, apart in 4 of 40 strong directions, and a little noise in all columns."""
    y = np.arange(n) % 5
    strong = rng.normal(size=(n, 40))
    strong[:, :4] = 0.3 * strong[:, :4] + 1.5 * np.eye(5, 4)[y]
    return strong @ orthonormal(d, 40, rng).T + 0.05 * rng.normal(size=(n, d)), y


@pytest.mark.parametrize("fit", [ldmlt.fit, ldmlt.fit_regression])
def test_wide_rows_are_learned_in_384_directions(fit, rng):
    X, y = wide_rows(1500, rng)
    M = fit(X[:1000], y[:1000], standardize=False, strength=1)
    assert np.linalg.matrix_rank(M - np.eye(600), tol=1e-9) == 384
    assert nn_error(X[1000:], y[1000:], M) < nn_error(X[1000:], y[1000:]) / 3


def test_a_dense_init_is_learned_in_all_directions(rng):
    X, y = wide_rows(600, rng, d=400)
    M = ldmlt.fit(X, y, init=np.eye(400), strength=1, max_iter=1)
    assert np.diff(np.linalg.eigvalsh(M)).min() > 1e-12  # no directions left at one weight


def test_many_directions_get_a_larger_sample(rng):
    """In noise, every anchor of the sample misses its margin."""
    X, y, seen = rng.normal(size=(3000, 380)), np.arange(3000) % 3, []
    ldmlt.fit(X, y, strength=1, standardize=False, max_iter=1, callback=seen.append)
    assert seen[0].updates > 1500
