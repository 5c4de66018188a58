"""ldmlt.py against its paper: each kernel has a naive twin written from the equations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.optimize import minimize
from scipy.spatial.distance import cdist, pdist

import ldmlt
from conftest import (
    assert_near,
    class_triplets,
    log_det_divergence,
    naive_distances,
    orthonormal,
    peak_bytes,
    random_metric,
)


def naive_step(M, p, q, rho, alpha):
    if q @ M @ q - p @ M @ p >= rho or not q.any():
        return M
    eta = alpha / np.trace(np.linalg.inv(np.eye(len(M)) - M) @ M @ np.outer(q, q))
    return np.linalg.inv(np.linalg.inv(M) + eta * (np.outer(p, p) - np.outer(q, q)))  # (6)


def naive_update(M, X, triplets, rho, alpha):
    for i, j, k in triplets:
        M = naive_step(M, X[i] - X[j], X[i] - X[k], rho, alpha)
    return M


def naive_disorder(D, y):
    return np.array([(d[y != c][:, None] < d[y == c]).sum() for d, c in zip(D, y, strict=False)])


# ---- Algorithm 1


@pytest.mark.parametrize("d", [1, 2, 3, 13, 80, 300])
def test_update_equals_algorithm_1_with_explicit_inverses(d, rng):
    X, M = rng.normal(size=(40, d)), random_metric(d, rng, 0.05, 0.6)
    triplets = rng.integers(40, size=(75, 3))
    got = ldmlt.update(M, X, triplets, rho=0.5, alpha=0.1)
    assert_allclose(got, naive_update(M, X, triplets, 0.5, 0.1), rtol=0, atol=1e-10)
    assert np.abs(got - M).max() > 1e-4


def test_a_triplet_exactly_at_the_margin_is_left_alone():
    X, M = np.array([[0.0], [1], [3]]), np.array([[0.5]])
    assert ldmlt.update(M, X, [[0, 1, 2]], rho=4, alpha=0.5) == 0.5
    assert ldmlt.update(M, X, [[0, 1, 2]], rho=4.01, alpha=0.5) > 0.5
    assert ldmlt.update(M, X, [], rho=5, alpha=0.5) == 0.5


@pytest.mark.parametrize("alpha", [0.5, 0.99])
@pytest.mark.parametrize("d", [1, 4, 12, 80])
@pytest.mark.parametrize("kind", ["classes", "reversed", "grid"])
def test_theorem_1_survives_rounding(kind, d, alpha, rng):
    y = np.arange(150) % 3
    X = rng.normal(size=(150, d)) + 3 * rng.normal(size=(3, d))[y]
    triplets = class_triplets(y, 100_000 if d < 80 else 15_000, rng)
    if kind == "reversed":  # drives M towards 0
        triplets = triplets[:, [0, 2, 1]]
    if kind == "grid":  # zero and axis-parallel differences
        X = (X > 2).astype(float)
    M = np.eye(d) / 2
    for _ in range(2):  # the output is valid input
        M = ldmlt.update(M, X, triplets, rho=1e3, alpha=alpha)
        np.linalg.cholesky(M)
        assert np.linalg.eigvalsh(M)[-1] < 1
        assert_array_equal(M, M.T)


def test_a_step_that_would_leave_only_rounding_is_skipped():
    X = np.array([[0.0], [1], [1e-7]])  # q is so short that eta p'Mp is 1e13
    assert ldmlt.update([[0.5]], X, [[0, 1, 2]], rho=1, alpha=0.2) == 0.5


def test_steps_that_would_make_m_nearly_singular_are_skipped():
    X, y = pytest.importorskip("sklearn.datasets").load_iris(return_X_y=True)
    conditions = []
    for seed, alpha in enumerate([0.1, 0.3, 0.6] * 4):  # such runs are chaotic, so it takes several
        M = ldmlt.fit(X, y, strategy="dynamic", alpha=alpha, max_iter=30, random_state=seed)
        values = np.linalg.eigvalsh(M * np.outer(X.std(axis=0), X.std(axis=0)))
        conditions.append(values[-1] / values[0])
    assert min(conditions) > 0 and 1e9 < max(conditions) < 1e13  # at the limit, not the rounding's


def test_one_long_pass_does_not_make_m_nearly_singular():
    """Each step shrinks M along (1, 1), which its diagonal hardly shows."""
    X = np.array([[0, 0], [1, 1], [3e-7, -3e-7]])
    M = ldmlt.update(np.eye(2) / 2, X, [[0, 1, 2]] * 100_000, rho=1, alpha=1e-3)
    assert 1e9 < np.linalg.cond(M) < 1e12  # 1e13 with no guard


def test_update_warns_if_it_must_return_its_start(monkeypatch, rng):
    monkeypatch.setattr(ldmlt, "_apply", lambda M, B, *rest: (M.fill(np.nan), B.fill(np.nan)))
    with pytest.warns(RuntimeWarning, match="start is returned") as caught:
        M = ldmlt.update(np.eye(2) / 2, rng.normal(size=(3, 2)), [[0, 1, 2]], rho=1, alpha=0.5)
    assert_array_equal(M, np.eye(2) / 2)
    assert [warning.filename for warning in caught] == [__file__]


def test_algorithm_3_takes_the_limit_of_a_small_start(rng):
    X, y = rng.normal(size=(12, 5)) + np.arange(12)[:, None] % 2, np.arange(12) % 2
    M = ldmlt.fit(X, y, strategy="random", alpha=0.1, max_iter=1, standardize=False)
    generator = np.random.default_rng(0)
    generator.permutation(12)  # the fit draws rows for its percentiles first
    triplets = ldmlt.select_triplets(X, y, strategy="random", random_state=generator)
    rho = np.ptp(np.percentile(pdist(X, "sqeuclidean"), [10, 90]))
    small = ldmlt.update(1e-9 * np.eye(5), X, triplets, rho=1e-9 * rho, alpha=0.1)
    assert_allclose(M, small / small.diagonal().mean(), atol=1e-6)
    assert np.abs(M - np.eye(5)).max() > 0.1


# ---- Algorithm 2


def test_theorem_2(rng):
    """The step on F is the M that minimises equation (3) among all metrics of the form (8)."""
    U, X = orthonormal(7, 2, rng), rng.normal(size=(3, 7))
    start, p, q = random_metric(2, rng, 0.1, 0.6), X[0] - X[1], X[0] - X[2]
    eta = 0.4 / (q @ U @ np.linalg.solve(np.eye(2) - start, start) @ U.T @ q)

    def whole(F):
        return np.eye(7) + U @ (F - np.eye(2)) @ U.T

    def equation_3(root):
        M = whole(root.reshape(2, 2) @ root.reshape(2, 2).T)
        return log_det_divergence(M, whole(start)) + eta * (p @ M @ p - q @ M @ q)

    best = minimize(equation_3, np.eye(2).ravel(), tol=1e-10).x.reshape(2, 2)
    F = ldmlt.update_compressed(start, U, X, [[0, 1, 2]], rho=100, alpha=0.4)
    assert_allclose(F, best @ best.T, atol=1e-5)
    assert np.abs(F - start).max() > 0.01


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_matrix, sparse.coo_array])
def test_update_compressed_equals_algorithm_2(container, rng):
    U, X = orthonormal(12, 4, rng), rng.normal(size=(30, 12))
    start, triplets = random_metric(4, rng, 0.1, 0.6), rng.integers(30, size=(80, 3))
    F = start
    for i, j, k in triplets:
        p, q = X[i] - X[j], X[i] - X[k]
        rho = p @ p - p @ U @ U.T @ p - q @ q + q @ U @ U.T @ q + 0.7
        F = naive_step(F, p @ U, q @ U, rho, 0.1)
    got = ldmlt.update_compressed(start, U, container(X), triplets, rho=0.7, alpha=0.1)
    assert_allclose(got, F, atol=1e-10)


def test_algorithm_2_with_a_full_basis_is_algorithm_1(rng):
    U, X = orthonormal(6, 6, rng), rng.normal(size=(30, 6))
    F, triplets = random_metric(6, rng, 0.1, 0.6), rng.integers(30, size=(80, 3))
    G = ldmlt.update_compressed(F, U, X, triplets, rho=0.7, alpha=0.1)
    M = ldmlt.update(U @ F @ U.T, X, triplets, rho=0.7, alpha=0.1)
    assert_allclose(U @ G @ U.T, M, atol=1e-10)


def test_compressed_transform_matches_the_dense_metric(rng):
    U, F = orthonormal(9, 3, rng), random_metric(3, rng, 0.1, 5)
    metric, X = ldmlt.CompressedMetric(U, F, rng.uniform(0.5, 9, 9)), rng.normal(size=(20, 9))
    E = ldmlt.transform(X, metric)
    assert_allclose(cdist(E, E, "sqeuclidean"), naive_distances(X, np.asarray(metric)), atol=1e-10)
    for rows in (X, sparse.csc_matrix(X)):
        R = ldmlt.transform(rows, metric, reduced=True)
        inside = naive_distances(X / metric.scale @ U, F)
        assert R.shape == (20, 3)
        assert_allclose(cdist(R, R, "sqeuclidean"), inside, atol=1e-10)


@pytest.mark.parametrize("size", [1, 7, 500])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_matrix])
def test_incremental_svd_keeps_the_energy_of_the_full_one(size, container, rng):
    X = rng.normal(size=(500, 60)) * 0.93 ** np.arange(60) @ orthonormal(60, 60, rng) + 0.3
    U = ldmlt.incremental_svd((container(X[at : at + size]) for at in range(0, 500, size)), 8)
    assert_allclose(U.T @ U, np.eye(8), atol=1e-12)
    assert np.sum((X @ U) ** 2) > 0.999 * np.sum(np.linalg.svd(X)[1][:8] ** 2)


def test_incremental_svd_stays_orthonormal_and_finds_the_rank(rng):
    V = orthonormal(12, 3, rng)
    X = rng.normal(size=(100_000, 3)) @ V.T
    X[:100] = 0
    U = ldmlt.incremental_svd(X[:, None], 5)
    assert_allclose(U.T @ U, np.eye(3), atol=1e-12)
    assert_allclose(U @ U.T, V @ V.T, atol=1e-9)


# ---- Algorithm 3


@pytest.mark.parametrize("classes", [2, 7, 90])
@pytest.mark.parametrize("kind", ["ties", "far", "outlier", "metric", "tied metric", "wide"])
def test_disorder_equals_brute_force(kind, classes, rng):
    y, X, M = rng.integers(classes, size=300), rng.integers(4, size=(300, 3)).astype(float), None
    if kind == "far":
        X += 1e9
    elif kind == "outlier":
        X = rng.normal(size=X.shape)
        X[5] = 1e3
    elif kind == "metric":
        X, M = rng.normal(size=X.shape), random_metric(3, rng, 0.1, 9)
    elif kind == "tied metric":
        M = np.array([[2.0, 1, 0], [1, 3, 1], [0, 1, 1]])
    elif kind == "wide":
        X = rng.integers(2, size=(300, 70)).astype(float)
    got = ldmlt.disorder(X, y, M)
    assert got.dtype == np.int64
    assert_array_equal(got, naive_disorder(naive_distances(X, M), y))


def test_disorder_on_threads_and_in_little_memory(rng):
    X, y = rng.integers(9, size=(4000, 4)), rng.integers(3, size=4000)
    counts = ldmlt.disorder(X, y, n_jobs=2)
    assert_array_equal(counts[:20], naive_disorder(cdist(X[:20], X, "sqeuclidean"), y))
    assert peak_bytes(lambda: ldmlt.disorder(X, y, n_jobs=1)) < 4000**2


def test_dynamic_triplets_follow_section_3e(rng):
    X, y, M = rng.normal(size=(90, 4)), rng.integers(3, size=90), random_metric(4, rng, 0.1, 9)
    X[y == 0] += 2
    triplets, D = ldmlt.select_triplets(X, y, M), naive_distances(X, M)
    theta = naive_disorder(D, y)
    assert np.abs(np.bincount(triplets[:, 0], minlength=90) - 450 * theta / theta.sum()).max() <= 1
    for i, j, k in triplets:
        assert j in np.argsort(np.where(y == y[i], -D[i], np.inf))[:5]
        assert k in np.argsort(np.where(y != y[i], D[i], np.inf))[:5]


def test_the_seed_picks_among_the_boundary_rows_in_the_order_of_their_distance():
    """So no sorting routine's inner order, and no rounding in a tie, can change `PAPER`."""
    X, y = np.random.default_rng(1).integers(9, size=(80, 2)), np.arange(80) % 2
    triplets = ldmlt.select_triplets(X, y, n_triplets=500)
    assert_array_equal(ldmlt.select_triplets(X / 7 + 0.1, y, n_triplets=500), triplets)

    X = np.random.default_rng(1).normal(size=(80, 2))
    generator, D = np.random.default_rng(0), naive_distances(X)
    generator.permutation(500), generator.random()  # which pick the anchors
    ranks = (5 * generator.random((500, 2))[:, 0]).astype(int)
    for (i, j, _), rank in zip(ldmlt.select_triplets(X, y, n_triplets=500), ranks, strict=True):
        assert j == np.argsort(np.where(y == y[i], -D[i], np.inf))[rank]


@pytest.mark.parametrize("with_metric", [False, True])
def test_nearest_triplets_are_those_that_a_sort_finds(with_metric, rng):
    X, y = rng.normal(size=(150, 5)), np.r_[rng.integers(4, size=147), 4, 4, 5]
    X[1], y[1] = X[0], y[0]  # a copy is no neighbour
    M = random_metric(5, rng, 0.1, 9) if with_metric else None
    triplets = ldmlt.select_triplets(X, y, M, strategy="nearest", n_triplets=30_000)
    D = naive_distances(X, M)
    for i in range(149):
        ranks = np.argsort(D[i])
        _, similar, dissimilar = triplets[triplets[:, 0] == i].T
        for got, kind, k in ((similar, y == y[i], 5), (dissimilar, y != y[i], 4)):
            nearest = ranks[(kind & (D[i] > 0))[ranks]][:k]
            assert set(D[i, got]) == set(D[i, nearest])


@pytest.mark.parametrize("strategy", ["dynamic", "nearest", "random"])
def test_selected_triplets_are_valid_even_with_no_disorder(strategy, rng):
    y = np.r_[rng.integers(3, size=40), 3, 4, 4]
    X = rng.normal(size=(43, 2)) + 100 * y[:, None]
    i, j, k = ldmlt.select_triplets(X, y, n_triplets=300, strategy=strategy).T
    assert len(i) == 300 and 40 not in i
    assert (i != j).all() and (y[i] == y[j]).all() and (y[i] != y[k]).all()


def section_4a_data():
    """Sixty rows whose disorder is very uneven: one class is far from the other two."""
    y = np.arange(60) % 3
    X = np.random.default_rng(2).normal(size=(60, 4)) * [1, 2, 1, 0.5]
    X[y == 0, 0] += 4
    X[y == 1, 2] += 1
    return X, y


def expected_cycle(X, y, U, rho):
    """One cycle of section III-E at a tiny alpha: the change in M^-1, for each unit of alpha N."""
    D, Z = naive_distances(X), X @ U
    theta = naive_disorder(D, y)
    change = 0
    for i, share in enumerate(theta / theta.sum()):
        for j in np.argsort(np.where(y == y[i], -D[i], np.inf))[:5]:
            for k in np.argsort(np.where(y != y[i], D[i], np.inf))[:4]:
                p, q = Z[i] - Z[j], Z[i] - Z[k]
                if q @ q - p @ p < rho:
                    change += share / 20 * (np.outer(p, p) - np.outer(q, q)) / (q @ q)
    return change


def test_a_paper_cycle_follows_section_3e_with_the_margin_of_section_4a():
    X, y = section_4a_data()
    options = ldmlt.PAPER | {"max_iter": 1, "alpha": 1e-7, "standardize": False}
    M = np.mean([ldmlt.fit(X, y, random_state=seed, **options) for seed in range(200)], axis=0)
    rho = np.ptp(np.percentile(pdist(X, "sqeuclidean"), [10, 90]))
    change = expected_cycle(X, y, np.eye(4), rho)
    change -= np.eye(4) * np.trace(change) / 4  # M comes back at a mean eigenvalue of 1
    assert_near((np.linalg.inv(M) - np.eye(4)) / (1e-7 * 300), change, 0.03)


def test_the_compressed_paper_margin_is_zero():
    X, y = section_4a_data()
    X[:, 3] *= 8  # what lies outside U picks the triplets, so that many meet a margin of 0
    U, options = np.eye(4)[:, :3], ldmlt.PAPER | {"max_iter": 1, "alpha": 1e-7}
    fits = [ldmlt.fit_compressed(X, y, basis=U, random_state=s, **options) for s in range(200)]
    F = np.mean([metric.F for metric in fits], axis=0)
    assert_near((np.linalg.inv(F) - np.eye(3)) / (1e-7 * 300), expected_cycle(X, y, U, 0), 0.1)


@pytest.mark.parametrize(("parting", "updates"), [(0.01, 0), (-0.01, 60)])
def test_compressed_paper_updates_only_where_q_is_shorter_than_p(parting, updates):
    y = np.arange(12) % 2
    X = np.eye(12) + parting * (y[:, None] == y) / 6  # a simplex, its classes a hair out or in
    seen, options = [], ldmlt.PAPER | {"max_iter": 1, "alpha": 1e-9}
    ldmlt.fit_compressed(X, y, basis=np.eye(12), callback=seen.append, **options)
    assert seen[0].updates == updates


def test_paper_makes_ten_cycles_from_z_scores_at_an_alpha_of_2_over_n():
    X, y = section_4a_data()
    seen, spread = [], X.std(axis=0)
    M = ldmlt.fit(X, y, **ldmlt.PAPER, callback=seen.append)
    same = ldmlt.fit(X / spread, y, strategy="dynamic", alpha=2 / 300, standardize=False)
    assert len(seen) == 10
    assert_allclose(M * np.outer(spread, spread), same, atol=1e-9)


@pytest.mark.parametrize("strategy", ["static", "dynamic", "random"])
def test_only_static_triplets_are_picked_once(strategy):
    seen = []
    ldmlt.fit(*section_4a_data(), strategy=strategy, alpha=1e-7, max_iter=3, callback=seen.append)
    first, second = np.diff([progress.metric for progress in seen], axis=0)
    repeated = np.linalg.norm(second - first) < 0.01 * np.linalg.norm(first)
    assert repeated == (strategy == "static")


def test_the_part_inside_u_counts_once_when_triplets_are_picked(rng):
    X, y = section_4a_data()
    options = ldmlt.PAPER | {"max_iter": 1, "alpha": 1e-7}
    U = np.eye(4)[:, :2]
    X[:, 2] *= 2  # now both parts matter, so that another mix of them picks other triplets
    fits = [ldmlt.fit_compressed(X, y, basis=U, random_state=s, **options) for s in range(200)]
    F = np.mean([metric.F for metric in fits], axis=0)
    assert_near((np.linalg.inv(F) - np.eye(2)) / (1e-7 * 300), expected_cycle(X, y, U, 0), 0.05)
