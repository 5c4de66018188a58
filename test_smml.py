"""smml.py against its paper: naive twins of the steps, and an independent convex solver."""

import warnings
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import sqrtm
from scipy.optimize import minimize
from scipy.spatial.distance import pdist

import smml
from conftest import (
    REGULARIZERS,
    hidden_classes,
    nn_error,
    orthonormal,
    peak_bytes,
    stop_after,
)


def naive_cayley(U, G, tau):
    A, identity = G @ U.T - U @ G.T, np.eye(len(U))
    return np.linalg.inv(identity + tau / 2 * A) @ (identity - tau / 2 * A) @ U


def constraints(m=40, d=4):
    rng = np.random.default_rng(3)
    similar = np.arange(m) % 2 == 0
    Z = rng.normal(size=(m, d)) * np.where(similar[:, None], np.geomspace(0.2, 2, d), 1)
    return Z @ orthonormal(d, d, rng) / np.sqrt(d), similar, np.where(similar, 0.3, 1.5)


def objective(U, w, Z, similar, b, gamma, loss="squared_hinge", regularizer="frobenius"):
    r = np.maximum(np.where(similar, 1, -1) * ((Z @ U) ** 2 @ w - b), 0)
    return REGULARIZERS[regularizer](w) + gamma * np.sum(r if loss == "hinge" else r**2)


def slsqp_optimum(Z, similar, b, gamma, loss, regularizer):
    """Solve with explicit slacks over M = L L', which shares no idea with the module."""
    m, d = Z.shape
    s = np.where(similar, 1, -1)

    def value(x):
        w = np.linalg.svd(x[m:].reshape(d, d))[1] ** 2
        return REGULARIZERS[regularizer](w) + gamma * np.sum(x[:m] ** (1 if loss == "hinge" else 2))

    def room(x):
        return x[:m] - s * (np.sum((Z @ x[m:].reshape(d, d)) ** 2, axis=1) - b)

    start, bounds = (
        np.r_[np.full(m, 5.0), np.eye(d).ravel()],
        [(0, None)] * m + [(None, None)] * d * d,
    )
    constraint = {"type": "ineq", "fun": room}
    best = minimize(value, start, bounds=bounds, constraints=constraint, options={"maxiter": 500})
    assert best.success
    return best.fun


def posed_problem(monkeypatch, loss, regularizer):
    """Return the problem that `solve` hands to the batch solver, with its hinge smoothed."""
    posed, batch = [], smml._batch
    monkeypatch.setattr(smml, "_batch", lambda *given: posed.append(given[0]) or batch(*given))
    options = {"loss": loss, "regularizer": regularizer, "callback": stop_after([])}
    smml.solve(*constraints(d=6), gamma=2, **options)
    return posed[0]._replace(smoothing=0.2)


# ---- Equations (1), (4), (5) and (6)


@pytest.mark.parametrize(("d", "p"), [(1, 1), (5, 5), (6, 3), (7, 3), (40, 1)])
def test_cayley_is_equation_1(d, p, rng):
    U, G = orthonormal(d, p, rng), rng.normal(size=(d, p))
    for tau in (0, 0.3, -2, 50):
        V = smml.cayley(U, G, tau)
        assert_allclose(V, naive_cayley(U, G, tau), atol=1e-10)
        assert_allclose(V.T @ V, np.eye(p), atol=1e-10)
    assert_allclose((smml.cayley(U, G, 1e-7) - U) / 1e-7, U @ G.T @ U - G, atol=1e-4)


@pytest.mark.parametrize(("d", "p"), [(20, 3), (7, 3), (5, 3), (5, 5)])
@pytest.mark.parametrize("kind", ["along U", "turning", "any"])
def test_cayley_stays_on_the_manifold_under_a_huge_gradient(kind, d, p, rng):
    U, G = orthonormal(d, p, rng), rng.normal(size=(d, p))
    huge = {"along U": U, "turning": U @ rng.normal(size=(p, p)), "any": G[::-1]}[kind]
    V = smml.cayley(U, 1e8 * huge + G, 1.0)
    assert_allclose(V.T @ V, np.eye(p), atol=1e-12)
    if kind == "along U":  # that part drops out of A
        assert_allclose(V, naive_cayley(U, G, 1.0), atol=1e-6)


@pytest.mark.parametrize(("s", "b", "violated"), [(1, 0.5, True), (-1, 30, True), (1, 30, False)])
def test_the_kkt_step_solves_equation_4(s, b, violated, rng):
    U, z, w = orthonormal(6, 4, rng), np.ones(6), np.ones(4)
    a = (z @ U) ** 2
    lam = smml._kkt_step(w, z @ U, float(s), float(b), 0.0, 0.2)
    best = minimize(
        lambda x: np.sum((x[:4] - 1) ** 2) + 0.2 * (x[4] - b) ** 2,
        np.ones(5),
        constraints={"type": "ineq", "fun": lambda x: s * (x[4] - a @ x[:4])},
        tol=1e-12,
    )
    assert_allclose(np.r_[w, b + s * lam / 0.4], best.x, atol=1e-4)
    assert (lam > 0) == violated


def test_a_pair_step_is_a_cayley_step_on_equation_5(rng):
    U, w = orthonormal(6, 4, rng), rng.uniform(1, 2, 4)
    z = U @ np.full(4, 0.7) + 0.1 * rng.normal(size=6)  # violated, but no w is pushed to 0
    V = U.copy()
    s, b, lambdas = np.array([[1.0], [0.1], [0.0]])
    lam = smml._kkt_step(w.copy(), z @ U, s[0], b[0], lambdas[0], 0.3)
    smml._pair_steps(V, w, z[None], s, b, lambdas, np.arange(1), np.arange(6)[None], 6, 0.3, 0.001)
    G = 2 * lam * np.outer(z, z) @ U @ np.diag(w)
    assert_allclose(V, naive_cayley(U, G, 0.001), atol=1e-12)
    assert np.abs(V - U).max() > 1e-6


@pytest.mark.parametrize(("p", "k"), [(8, 3), (2, 4), (4, 4)])
def test_a_block_step_is_equation_6(p, k, rng):
    U, z, w = orthonormal(8, p, rng), rng.normal(size=8), rng.uniform(1, 2, p)
    G, rows = np.outer(z, z @ U * w), rng.permutation(8)
    expected, g = U.copy(), z @ U * w
    for K in np.split(rows, range(k, 8, k)):
        H = U[K]
        independent = H[:, : min(H.shape)]
        root = sqrtm(independent.T @ independent).real  # P^(1/2)
        R = np.linalg.pinv(independent) @ H[:, min(H.shape) :]
        V, rest = independent @ np.linalg.inv(root), np.hstack([root, root @ R])
        expected[K] = naive_cayley(V, G[K] @ rest.T, 0.05) @ rest
        smml._rotate(U, K, z, g, 0.05)
    assert_allclose(U, expected, atol=1e-10)


def test_a_huge_pair_step_turns_u_by_less_than_60_degrees(rng):
    U, (z, v) = orthonormal(6, 6, rng), rng.normal(size=(2, 6))
    V = U.copy()
    smml._rotate(V, np.arange(6), z, v, 1e9)
    assert 0.1 < np.linalg.norm(V - U, 2) < 1  # the chord; a free Cayley step would near 2
    assert_allclose(V.T @ V, np.eye(6), atol=1e-12)


# ---- The solvers


@pytest.mark.parametrize("p", [6, 2])
@pytest.mark.parametrize("regularizer", REGULARIZERS)
@pytest.mark.parametrize("loss", ["squared_hinge", "hinge"])
def test_gradients_agree_with_finite_differences(loss, regularizer, p, rng, monkeypatch):
    task = posed_problem(monkeypatch, loss, regularizer)
    Z, U, w, h = task.pairs.Z, orthonormal(6, p, rng), rng.uniform(1, 3, p), 1e-6

    def value(U, w):
        return task.objective((Z @ U) ** 2 @ w, w)

    numeric = [(value(U, w + h * e) - value(U, w - h * e)) / (2 * h) for e in np.eye(p)]
    state = smml._State(U, w, (Z @ U) ** 2 @ w, value(U, w))
    assert_allclose(smml._newton_step(task, (Z @ U) ** 2, state)[0], numeric, atol=1e-5)
    G = rng.normal(size=(6, p))
    move = np.vstack([U.T @ G - G.T @ U, G - U @ U.T @ G])
    gradient = smml._u_gradient(task, state)[0]
    slope = (value(smml.cayley(U, G, -h), w) - value(smml.cayley(U, G, h), w)) / (2 * h)
    assert np.sum(gradient * move[: len(gradient)]) == pytest.approx(slope, rel=1e-5)


@pytest.mark.parametrize("gamma", [0.3, 10])
@pytest.mark.parametrize(
    ("options", "excess"),
    [
        ({}, 0.002),
        ({"loss": "hinge"}, 0.01),
        ({"regularizer": "logdet"}, 0.01),
        ({"regularizer": "trace"}, 0.01),
        ({"loss": "hinge", "regularizer": "trace"}, 0.01),
        ({"solver": "online"}, 0.05),
        ({"solver": "online", "block_size": 2}, 0.05),
    ],
)
def test_solve_reaches_the_convex_optimum(options, excess, gamma):
    data = constraints()
    kind = options.get("loss", "squared_hinge"), options.get("regularizer", "frobenius")
    U, w = smml.solve(*data, gamma=gamma, **options)
    ratio = objective(U, w, *data, gamma, *kind) / slsqp_optimum(*data, gamma, *kind)
    assert 0.999 < ratio < 1 + excess


@pytest.mark.parametrize(("m", "d", "gamma", "rel"), [(300, 12, 5, 2e-3), (150, 20, 0.1, 1e-3)])
def test_solve_reaches_cvxpy_where_many_eigenvalues_are_zero(m, d, gamma, rel):
    cp = pytest.importorskip("cvxpy")
    Z, similar, b = constraints(m, d)
    M = cp.Variable((d, d), PSD=True)
    r = cp.pos(cp.multiply(np.where(similar, 1, -1), cp.sum(cp.multiply(Z @ M, Z), axis=1) - b))
    best = cp.Problem(cp.Minimize(cp.trace(M) + gamma * cp.sum_squares(r))).solve(solver="SCS")
    U, w = smml.solve(Z, similar, b, gamma=gamma, regularizer="trace")
    assert np.count_nonzero(w) <= 2 * d / 3
    value = objective(U, w, Z, similar, b, gamma, regularizer="trace")
    assert value == pytest.approx(best, rel=rel)


@pytest.mark.parametrize("rank", [1, 3, 9, 50])
@pytest.mark.parametrize("gamma", [1e-3, 1, 1e6])
@pytest.mark.parametrize(
    "options", [{}, {"loss": "hinge"}, {"solver": "online"}, {"solver": "online", "block_size": 4}]
)
def test_every_round_stays_on_the_manifold(options, gamma, rank):
    data, seen = constraints(m=60, d=9), []

    def watch(progress):
        seen.append(progress)
        return progress.iteration == 40

    smml.solve(*data, gamma=gamma, rank=rank, callback=watch, **options)
    for _, (U, w), value in seen:
        assert_allclose(U.T @ U, np.eye(min(rank, 9)), atol=1e-12)
        assert w[-1] >= 0 and (np.diff(w) <= 0).all()
        assert value == pytest.approx(objective(U, w, *data, gamma, options.get("loss")))
    values = np.array([progress.objective for progress in seen])
    if not options:  # the batch solver on problem (3) reports where it stands, not its best
        assert (np.diff(values) <= 1e-13 * values[1:]).all()


@pytest.mark.parametrize("seed", range(3))
def test_the_online_solver_stops_soon_after_it_is_within_2_per_cent(seed):
    data, seen = constraints(m=400, d=12), []
    best = objective(*smml.solve(*data, gamma=4), *data, 4)
    smml.solve(*data, gamma=4, solver="online", random_state=seed, callback=seen.append)
    assert seen[-1].objective < 1.02 * best < seen[0].objective
    assert len(seen) < 300


def test_tau_grows_after_an_epoch_that_helped_and_shrinks_after_one_that_did_not(monkeypatch, rng):
    taus, seen, epoch = [], [], smml._epoch

    def spy(pairs, U, w, lambdas, gamma, tau, k, rng):
        taus.append(tau)
        return epoch(pairs, U, w, lambdas, gamma, tau, k, rng)

    monkeypatch.setattr(smml, "_epoch", spy)
    Z = rng.normal(size=(200, 6))
    smml.solve(
        Z, abs(Z[:, 0] - Z[:, 1]) < 1, (2, 9), gamma=4, solver="online", callback=seen.append
    )
    is_best_yet = np.diff([progress.objective for progress in seen])[:-1] < 0
    has_grown = np.diff(taus)[1:] > 0
    assert is_best_yet.any() and has_grown[is_best_yet].all() and not has_grown.all()


def test_online_epochs_turn_u_to_where_w_alone_cannot_go(rng):
    """At rank 1 the start is a random direction, and only column 0 parts the classes."""
    y = np.arange(300) % 2
    X = rng.normal(size=(300, 30))
    X[:, 0] = y + 0.05 * X[:, 0]
    seen = []
    smml.fit(X, y, rank=1, gamma=1e-9, **smml.PAPER, callback=stop_after(seen))
    start, M = seen[0].metric, smml.fit(X, y, rank=1, **smml.PAPER)
    assert nn_error(X, y, M) < 0.05 < 0.15 < nn_error(X, y, start)


def test_the_solver_can_leave_a_w_of_all_zeros():
    """With one column, the first Newton step overshoots to 0; the optimum is w = 1 / 400."""
    Z, similar = np.array([[20.0], [20.0], [20.0]]), [True, False, False]
    _, w = smml.solve(Z, similar, (0.5, 1), gamma=1, loss="hinge", regularizer="trace")
    assert w[0] == pytest.approx(1 / 400, rel=0.02)


def test_a_callers_regularizer():
    data = constraints()
    own = smml.solve(*data, gamma=1, regularizer=lambda w: (np.sum((w - 1) ** 2), 2 * (w - 1)))
    assert_allclose(own[1], smml.solve(*data, gamma=1)[1])

    def entropy(w):  # its gradient is infinite at 0
        return np.sum(np.where(w > 0, w * np.log(w), 0) - w + 1), np.log(w)

    U, w = smml.solve(*data, gamma=1, regularizer=entropy)
    REGULARIZERS["entropy"] = lambda w: entropy(w)[0]
    try:
        best = slsqp_optimum(*data, 1, "squared_hinge", "entropy")
        assert objective(U, w, *data, 1, regularizer="entropy") < 1.002 * best
    finally:
        del REGULARIZERS["entropy"]


@pytest.mark.parametrize(
    "regularizer",
    [np.sum, lambda w: (np.sum(w), 1.0), lambda w: (np.nan, w)],
    ids=["no gradient", "one number for a gradient", "no value"],
)
def test_a_regularizer_that_gives_no_value_and_gradient_is_refused(regularizer):
    with pytest.raises((TypeError, ValueError)):
        smml.solve(*constraints(), gamma=1, regularizer=regularizer)


@pytest.mark.parametrize("solver", ["batch", "online"])
def test_low_rank_holds_nothing_d_by_d(solver, rng):
    Z, similar = rng.normal(size=(50, 3000)) / 50, np.arange(50) < 25

    def run():
        smml.solve(
            Z, similar, (0.1, 1), gamma=1, rank=3, solver=solver, callback=lambda p: p[0] > 3
        )

    run()
    assert peak_bytes(run) < 3000**2 * 8 / 5


def test_running_out_of_rounds_warns_once():
    with pytest.warns(RuntimeWarning, match="raise max_iter") as caught:
        smml.solve(*constraints(), gamma=1, max_iter=2)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("options", [{}, {"loss": "hinge"}, {"solver": "online"}])
def test_settling_in_the_last_round_gives_no_warning(options):
    solve, seen = partial(smml.solve, *constraints(), gamma=1, **options), []
    _, w = solve(callback=seen.append)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_allclose(solve(max_iter=len(seen))[1], w)
    with pytest.warns(RuntimeWarning, match="max_iter"):
        solve(max_iter=len(seen) - 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"solver": "online", "loss": "hinge"}, "online"),
        ({"solver": "online", "regularizer": "logdet"}, "online"),
        ({"block_size": 2}, "block_size"),
        ({"loss": "huber"}, "'squared_hinge', 'hinge'"),
        ({"regularizer": "l1"}, "'logdet'"),
        ({"rank": 0}, "rank"),
        ({"gamma": -1}, "gamma"),
        ({"tol": -1}, "tol"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        smml.solve(*constraints(), **{"gamma": 1, **options})


# ---- The experiments' setting


def test_paper_poses_the_problem_of_section_4():
    """With next to no learning, the objective is the loss of M0 on the paper's pairs."""
    X, y = hidden_classes()
    X *= np.arange(1, 9)
    D, same = pdist(X / X.std(axis=0), "sqeuclidean"), pdist(y[:, None]) == 0
    near, far = np.percentile(D, [1, 99])
    losses = np.maximum(D[same] - near, 0) ** 2, np.maximum(far - D[~same], 0) ** 2
    expected = 8 * (losses[0].mean() + losses[1].mean()) / 2 / ((near + far) / 2) ** 2
    seen = []
    for seed in range(10):
        smml.fit(X, y, gamma=1e-9, **smml.PAPER, random_state=seed, callback=stop_after(seen))
    assert np.mean([p.objective for p in seen]) / 1e-9 == pytest.approx(expected, rel=0.02)


def test_paper_draws_its_pairs_from_all_rows_alike(monkeypatch, rng):
    """A rare class lies far away, so the long differences tell how often it is drawn."""
    y = np.repeat([0, 1, 2], [100, 9950, 9950])
    X = rng.normal(size=(len(y), 1)) + 1000 * (y == 0)[:, None]
    posed, alternate = [], smml._alternate
    monkeypatch.setattr(smml, "_alternate", lambda *a: posed.append(a[0].Z) or alternate(*a))
    for seed in range(10):
        smml.fit(X, y, **smml.PAPER, random_state=seed, callback=stop_after([]))
    long_share = np.mean([np.abs(Z) > np.abs(Z).max() / 2 for Z in posed])
    assert long_share == pytest.approx((0.005 + 0.01) / 2, rel=0.4)  # as anchor, or as other row


def test_paper_starts_from_a_random_point_of_the_manifold():
    X, y = hidden_classes()
    X[:, 0] *= 30  # any start that looked at the data would lie along this column
    options = smml.PAPER | {"rank": 1, "gamma": 1e-9, "standardize": False}
    starts = [smml.fit(X, y, random_state=s, callback=stop_after([]), **options) for s in range(80)]
    assert_allclose(np.mean(starts, axis=0), np.eye(8) / 8, atol=0.06)
