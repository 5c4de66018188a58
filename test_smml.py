"""smml.py against its paper: naive twins of the steps, and an independent convex solver."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import sqrtm
from scipy.optimize import minimize
from scipy.spatial.distance import pdist

import ldmlt
import smml
from conftest import hidden_classes, nn_error, orthonormal, peak_bytes, random_metric

REGULARIZERS = {
    "frobenius": lambda w: np.sum((w - 1) ** 2),
    "logdet": lambda w: np.sum(w - np.log(w) - 1),
    "trace": np.sum,
}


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


def problem(loss="squared_hinge", regularizer="frobenius", d=6):
    Z, similar, b = constraints(d=d)
    method = smml._check_method("batch", loss, regularizer, 2.0, None)
    return smml._Problem(Z, np.where(similar, 1.0, -1.0), b, method, 0.2 * (loss == "hinge"))


# ---- Equations (1), (4), (5) and (6)


@pytest.mark.parametrize(("d", "p"), [(1, 1), (5, 5), (6, 3), (7, 3), (40, 1)])
def test_cayley_is_equation_1(d, p, rng):
    U, G = orthonormal(d, p, rng), rng.normal(size=(d, p))
    for tau in (0, 0.3, -2, 50):
        V = smml.cayley(U, G, tau)
        assert_allclose(V, naive_cayley(U, G, tau), atol=1e-10)
        assert_allclose(V.T @ V, np.eye(p), atol=1e-10)
    assert_allclose((smml.cayley(U, G, 1e-7) - U) / 1e-7, U @ G.T @ U - G, atol=1e-4)


@pytest.mark.parametrize(("s", "b", "violated"), [(1, 0.5, True), (-1, 30, True), (1, 30, False)])
def test_the_kkt_step_solves_equation_4(s, b, violated, rng):
    U, z, w, v = orthonormal(6, 4, rng), np.ones(6), np.ones(4), np.zeros(6)
    pair, a = np.array([s, b, 0.0]), (z @ U) ** 2
    smml._kkt_step(U, w, z, pair, 0.2, v)
    best = minimize(
        lambda x: np.sum((x[:4] - 1) ** 2) + 0.2 * (x[4] - b) ** 2,
        np.ones(5),
        constraints={"type": "ineq", "fun": lambda x: s * (x[4] - a @ x[:4])},
        tol=1e-12,
    )
    assert_allclose(np.r_[w, b + s * pair[2] / 0.4], best.x, atol=1e-4)
    assert (pair[2] > 0) == violated


def test_a_pair_step_is_a_cayley_step_on_equation_5(rng):
    U, z, w = orthonormal(6, 4, rng), rng.normal(size=6), rng.uniform(1, 2, 4)
    V, pairs = U.copy(), np.array([[1.0, 0.1, 0.0]])
    smml._pair_steps(V, w, z[None], pairs, np.arange(6)[None], 6, 0.3, 0.02)
    G = 2 * pairs[0, 2] * np.outer(z, z) @ U @ np.diag(w)
    assert_allclose(V, naive_cayley(U, G, 0.02), atol=1e-12)
    assert np.abs(V - U).max() > 1e-3


@pytest.mark.parametrize(("p", "k"), [(8, 3), (2, 4), (4, 4)])
def test_a_block_step_is_equation_6(p, k, rng):
    U, z, w = orthonormal(8, p, rng), rng.normal(size=8), rng.uniform(1, 2, p)
    G, rows = np.outer(z, z @ U * w), rng.permutation(8)
    expected = U.copy()
    for K in np.split(rows, range(k, 8, k)):
        H = U[K]
        independent = H[:, : min(H.shape)]
        root = sqrtm(independent.T @ independent).real  # P^(1/2)
        R = np.linalg.pinv(independent) @ H[:, min(H.shape) :]
        V, rest = independent @ np.linalg.inv(root), np.hstack([root, root @ R])
        expected[K] = naive_cayley(V, G[K] @ rest.T, 0.05) @ rest
    smml._rotate(U, z, U @ (z @ U * w), 0.05, rows, k)
    assert_allclose(U, expected, atol=1e-10)


# ---- The solvers


@pytest.mark.parametrize("p", [6, 2])
@pytest.mark.parametrize("regularizer", REGULARIZERS)
@pytest.mark.parametrize("loss", ["squared_hinge", "hinge"])
def test_gradients_agree_with_finite_differences(loss, regularizer, p, rng):
    task, U, w, h = problem(loss, regularizer), orthonormal(6, p, rng), rng.uniform(1, 3, p), 1e-6

    def value(U, w):
        return task.objective((task.Z @ U) ** 2 @ w, w)

    numeric = [(value(U, w + h * e) - value(U, w - h * e)) / (2 * h) for e in np.eye(p)]
    assert_allclose(smml._newton_step(task, (task.Z @ U) ** 2, w)[0], numeric, atol=1e-5)
    G = rng.normal(size=(6, p))
    move = np.vstack([U.T @ G - G.T @ U, G - U @ U.T @ G])
    gradient = smml._u_gradient(task, U, task.Z @ U, w)[0]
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


def test_solve_reaches_cvxpy_where_many_eigenvalues_are_zero():
    cp = pytest.importorskip("cvxpy")
    Z, similar, b = constraints(m=300, d=12)
    M = cp.Variable((12, 12), PSD=True)
    r = cp.pos(cp.multiply(np.where(similar, 1, -1), cp.sum(cp.multiply(Z @ M, Z), axis=1) - b))
    best = cp.Problem(cp.Minimize(cp.trace(M) + 5 * cp.sum_squares(r))).solve(solver="SCS")
    U, w = smml.solve(Z, similar, b, gamma=5, regularizer="trace")
    assert np.count_nonzero(w) <= 8
    assert objective(U, w, Z, similar, b, 5, regularizer="trace") == pytest.approx(best, rel=2e-3)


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
    assert "loss" in options or (np.diff(values) <= 1e-13 * values[1:]).all()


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
    with pytest.raises(ValueError, match="value, gradient"):
        smml.solve(*data, gamma=1, regularizer=np.sum)


@pytest.mark.parametrize("solver", ["batch", "online"])
def test_low_rank_holds_nothing_d_by_d(solver, rng):
    Z, similar = rng.normal(size=(50, 3000)) / 50, np.arange(50) < 25

    def run():
        smml.solve(
            Z, similar, (0.1, 1), gamma=1, rank=3, solver=solver, callback=lambda p: p[0] > 3
        )

    run()
    assert peak_bytes(run) < 3000**2 * 8 / 5


def test_blocks_give_the_same_result_on_threads(monkeypatch):
    monkeypatch.setattr(smml, "_THREAD_WORK", 0)
    options = {"gamma": 1, "solver": "online", "block_size": 2, "callback": lambda p: p[0] == 3}
    one, two = (smml.solve(*constraints(d=9), n_jobs=n, **options) for n in (1, 2))
    assert_array_equal(one[0], two[0])


def test_running_out_of_rounds_warns_once():
    with pytest.warns(RuntimeWarning, match="raise max_iter") as caught:
        smml.solve(*constraints(), gamma=1, max_iter=2)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"solver": "online", "loss": "hinge"}, "solver='batch'"),
        ({"solver": "online", "regularizer": "logdet"}, "solver='batch'"),
        ({"block_size": 2}, "solver='online'"),
        ({"loss": "huber"}, "'squared_hinge', 'hinge'"),
        ({"regularizer": "l1"}, "'logdet'"),
        ({"rank": 0}, "at least 1"),
        ({"gamma": -1}, "gamma"),
        ({"tol": -1}, "tol"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        smml.solve(*constraints(), **{"gamma": 1, **options})


# ---- The friendly layer


@pytest.mark.parametrize(
    "options",
    [
        {"rank": 1},
        {"rank": 3},
        {"loss": "hinge"},
        {"regularizer": "logdet"},
        {"regularizer": "trace"},
        {"solver": "online"},
    ],
)
def test_fit_learns_with_every_option(options):
    X, y = hidden_classes()
    M = smml.fit(X, y, **options)
    assert len(smml.components(M)) <= options.get("rank", 8)
    assert nn_error(X, y, M) < 0.6 * nn_error(X, y)


def test_paper_is_the_setting_of_section_4(monkeypatch):
    X, y = hidden_classes()
    seen, online = [], smml._online
    monkeypatch.setattr(smml, "_online", lambda *a: seen.append(a[0]) or online(*a))
    M = smml.fit(X, y, standardize=False, **smml.PAPER)
    (task,), (near, far) = seen, np.percentile(pdist(X, "sqeuclidean"), [1, 99])
    assert_allclose(task.b, np.where(task.s > 0, near, far) / ((near + far) / 2))
    assert len(task.s) == 900 and task.s.sum() == 0
    assert ldmlt.disorder(X, y, M).sum() < ldmlt.disorder(X, y).sum()


def labelled_pairs(y, rng, m=600):
    pairs = rng.integers(len(y), size=(m, 2))
    return pairs, y[pairs[:, 0]] == y[pairs[:, 1]]


def test_pair_labels_may_be_signs_bits_or_booleans(rng):
    X, y = hidden_classes()
    pairs, similar = labelled_pairs(y, rng)
    M = smml.fit_pairs(X, pairs, similar)
    for labels in (similar * 1, 2.0 * similar - 1, similar.tolist()):
        assert_array_equal(smml.fit_pairs(X, pairs, labels), M)
    with pytest.raises(ValueError, match=r"labels\[0\] is 2"):
        smml.fit_pairs(X, pairs, np.full(600, 2))


@pytest.mark.parametrize("size", [1e-3, 1, 1e4])
def test_a_callers_targets_are_distances_under_the_result(size, rng):
    X, y = hidden_classes()
    pairs, similar = labelled_pairs(y, rng)
    M = smml.fit_pairs(X, pairs, similar, targets=(size, 4 * size), gamma=1e5)
    distances = np.sum(smml.transform(X[pairs[:, 0]] - X[pairs[:, 1]], M) ** 2, axis=1)
    assert np.mean(distances[similar] < 2 * size) > 0.85
    assert np.mean(distances[~similar] > 3 * size) > 0.85
    each = np.where(similar, size, 4 * size)
    assert_array_equal(smml.fit_pairs(X, pairs, similar, targets=each, gamma=1e5), M)


def test_init_is_m0(rng):
    X, y = hidden_classes()
    pairs, similar = labelled_pairs(y, rng)
    M0 = random_metric(8, rng, 0.1, 9)
    assert_allclose(smml.fit_pairs(X, pairs, similar, targets=(1e9, 0), init=M0), M0, atol=1e-9)
    assert_allclose(smml.fit(X, y, gamma=1e-9, init=M0), M0, atol=1e-6)
    assert_allclose(smml.fit(X, y, gamma=1e-9, standardize=False), np.eye(8), atol=1e-6)
