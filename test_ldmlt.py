"""ldmlt.py against its paper: each kernel has a naive twin written from the equations."""

import re
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.linalg import expm, fractional_matrix_power, null_space, sqrtm
from scipy.optimize import minimize
from scipy.spatial.distance import cdist, pdist

import ldmlt
from conftest import (
    class_triplets,
    embedded,
    hidden_classes,
    matching_pairs,
    missed_precision,
    nearest_rows,
    nn_error,
    orthonormal,
    peak_bytes,
    random_metric,
    shape_of,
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


def naive_distances(X, M=None):
    Z = X[:, None] - X
    return np.einsum("ijk,kl,ijl->ij", Z, np.eye(X.shape[1]) if M is None else M, Z)


def naive_disorder(D, y):
    return np.array([(d[y != c][:, None] < d[y == c]).sum() for d, c in zip(D, y, strict=False)])


def log_det_divergence(A, B):
    ratio = A @ np.linalg.inv(B)
    return np.trace(ratio) - np.linalg.slogdet(ratio)[1] - len(A)  # (5)


def chunked(X, y, size):
    return ((X[at : at + size], y[at : at + size]) for at in range(0, len(y), size))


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


def test_a_saved_compressed_metric_opens_without_pickle(tmp_path):
    X, y = hidden_classes()
    metric = ldmlt.fit_compressed(X, y, rank=4)
    np.savez(tmp_path / "metric.npz", **metric._asdict())
    with np.load(tmp_path / "metric.npz", allow_pickle=False) as file:
        assert sorted(file) == ["F", "U", "scale"]
        assert_array_equal(
            ldmlt.transform(X, ldmlt.CompressedMetric(**file)), ldmlt.transform(X, metric)
        )


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("options", [{}, {"tol": 0.5}, dict(ldmlt.PAPER)])
def test_fit_compressed_is_the_same_on_sparse_and_dense_rows(options, standardize):
    X, y = hidden_classes()
    X = np.where(np.abs(X) > 0.5, X, 0)
    options = options | {"rank": 5, "standardize": standardize}
    a, b = (ldmlt.fit_compressed(A, y, **options) for A in (X, sparse.csr_array(X)))
    assert a.U.shape == (X.shape[1], 5)
    assert_allclose(np.asarray(a), np.asarray(b), atol=1e-3)


@pytest.mark.parametrize("options", [{}, dict(ldmlt.PAPER)])
def test_sparse_rows_are_rescaled_only_if_asked(options):
    X, y = hidden_classes()
    X *= np.arange(1, 9)
    assert_array_equal(ldmlt.fit_compressed(sparse.csr_matrix(X), y, **options).scale, 1)
    for rows, asked in ((X, {}), (sparse.csr_matrix(X), {"standardize": True})):
        assert_allclose(ldmlt.fit_compressed(rows, y, **options, **asked).scale, X.std(axis=0))


@pytest.mark.parametrize("options", [{}, dict(ldmlt.PAPER)])
def test_sparse_columns_of_any_fill_get_the_scale_of_dense_ones(options, rng):
    X = rng.normal(size=(300, 40)) * (rng.random((300, 40)) < np.geomspace(0.002, 1, 40))
    X[:, ::3] = X[:, ::3] != 0
    X[:2, 20:] = -9999
    fit = partial(ldmlt.fit_compressed, y=np.arange(300) % 2, rank=2, standardize=True, **options)
    assert_allclose(fit(sparse.csr_array(X)).scale, fit(X).scale)


def test_sparse_columns_may_be_constant_or_far_from_zero():
    X, y = hidden_classes(n=20_000)
    X = np.c_[X + 1e4, np.full(len(y), 0.1)]
    metric = ldmlt.fit_compressed(sparse.csr_matrix(X), y, standardize=True)
    assert nn_error(X[:500], y[:500], metric) < 0.1


def test_a_sparse_dataframe_counts_as_sparse():
    pd = pytest.importorskip("pandas")
    X, y = hidden_classes()
    X = np.where(X > 0.5, X, 0)
    metric = ldmlt.fit_compressed(pd.DataFrame(X).astype(pd.SparseDtype(float, 0)), y)
    assert_array_equal(metric.F, ldmlt.fit_compressed(sparse.csr_matrix(X), y).F)


@pytest.mark.parametrize("useful", ["inside", "outside"])
def test_the_part_that_parts_the_classes_gains_weight(useful, rng):
    y = np.arange(600) % 2
    X = rng.normal(size=(600, 12))
    X[:, :2] += 1.2 * y[:, None]
    basis = np.eye(12)[:, :2] if useful == "inside" else np.eye(12)[:, 2:6]
    weight = ldmlt.fit_compressed(X, y, basis=basis, strength=1).F.diagonal().mean()
    assert weight > 2 if useful == "inside" else weight < 0.9


def test_the_default_basis_favours_the_classes_and_the_papers_does_not(rng):
    y = np.arange(600) % 2
    X = rng.normal(size=(600, 20)) * np.r_[0.1, 1.5, 1.2, np.full(17, 0.3)]
    X[:, 0] += y  # parts the classes, but is only third in spread
    default = ldmlt.fit_compressed(X, y, rank=2, standardize=False).U
    paper = ldmlt.fit_compressed(X, y, rank=2, standardize=False, **ldmlt.PAPER).U
    principal = np.linalg.svd(X - X.mean(axis=0), full_matrices=False)[2][:2]
    assert np.linalg.norm(default[0]) > 0.9
    assert_allclose(paper @ paper.T, principal.T @ principal, atol=1e-4)


def test_fit_compressed_learns_in_a_given_basis_and_resumes():
    X, y = hidden_classes()
    basis = np.eye(X.shape[1])[:, :-1]
    metric = ldmlt.fit_compressed(X, y, basis=basis)
    assert_array_equal(metric.U, basis)
    assert_array_equal(metric.scale, 1)
    assert nn_error(X, y, metric) < nn_error(X, y) / 2
    resumed = ldmlt.fit_compressed(X, y, init=metric, max_iter=1)
    assert nn_error(X, y, resumed) < nn_error(X, y) / 2
    with pytest.raises(ValueError, match="basis differs"):
        ldmlt.fit_compressed(X, y, basis=basis[:, :2], init=metric)


def test_wide_sparse_rows_stay_sparse(rng):
    n, d, y = 600, 100_000, np.arange(600) % 3
    columns = np.hstack(
        [rng.integers(d, size=(n, 20)), 10 * y[:, None] + rng.integers(10, size=(n, 3))]
    )
    X = sparse.csr_matrix(
        (np.ones(columns.size), (np.repeat(np.arange(n), 23), columns.ravel())), (n, d)
    )
    found = []
    peak = peak_bytes(lambda: found.append(ldmlt.fit_compressed(X, y, rank=5, standardize=False)))
    assert peak < n * d * 8 / 4
    assert nn_error(ldmlt.transform(X, found[0], reduced=True), y) < 0.02
    with pytest.raises(ValueError, match="limit"):
        np.asarray(found[0])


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


def assert_near(got, expected, share):
    assert np.linalg.norm(got - expected) < share * np.linalg.norm(expected)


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


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_matrix])
def test_what_lies_outside_the_basis_counts_toward_the_margin(container, rng):
    """Rho-bar: the second column alone parts the classes, so nothing inside U is violated."""
    y = np.arange(100) % 2
    X = np.column_stack([rng.normal(size=(100, 2)), 4.0 * y])[:, [0, 2, 1]] * [0.3, 1, 0.3]
    seen = []
    ldmlt.fit_compressed(container(X), y, basis=np.eye(3)[:, ::2], callback=seen.append)
    assert seen[0].updates == 0


def test_fit_stops_when_the_total_disorder_settles():
    X, y = hidden_classes()
    seen = []
    ldmlt.fit(X, y, tol=0.01, max_iter=200, callback=seen.append)
    taus = np.array([ldmlt.disorder(X, y, progress.metric).sum() for progress in seen])
    changes = np.abs(np.diff(taus)) / taus[:-1]
    assert changes[-1] <= 0.0101 and (changes[:-1] > 0.0099).all()
    with pytest.warns(RuntimeWarning, match="raise max_iter") as caught:
        ldmlt.fit(X, y, tol=0, max_iter=2)
    assert [warning.filename for warning in caught] == [__file__]


def test_memory_does_not_grow_with_n():
    X, y = hidden_classes(n=200_000, d=30)
    ldmlt.fit(X[:99], y[:99])
    assert peak_bytes(lambda: ldmlt.fit(X, y, max_iter=2)) < X.nbytes / 2


def test_fit_triplets_learns_a_hidden_metric_as_judgements_arrive(rng):
    X, truth = rng.normal(size=(300, 8)), random_metric(8, rng, 0, 1)
    D = naive_distances(X, np.linalg.matrix_power(truth, 8))
    i, j, k = rng.integers(300, size=(3, 6000))
    triplets = np.where((D[i, j] < D[i, k])[:, None], np.c_[i, j, k], np.c_[i, k, j])

    def wrong(M):
        learned, (i, j, k) = naive_distances(X, M), triplets[3000:].T
        return np.mean(learned[i, j] > learned[i, k])

    M = None
    for batch in np.split(triplets[:3000], 30):
        M = ldmlt.fit_triplets(X, batch, init=M)
    assert wrong(M) < wrong(None) / 3
    few, default = (wrong(ldmlt.fit_triplets(X, triplets[:3000], max_iter=k)) for k in (1, None))
    assert few < 0.7 * wrong(None) and default < 0.7 * few


# ---- The block step


def naive_block(E, y, groups=None):
    """Each row's near rows of both kinds, and its scale, as docs/ldmlt.md defines them."""
    for i, D in enumerate(naive_distances(E)):
        order = np.argsort(D)
        order = order if groups is None else order[groups[order] != groups[i]]
        others = order[y[order] != y[i]][: ldmlt._NEIGHBOURS]
        no_copy = D[order] > ldmlt._NEAR_COPY * D[others].mean()
        own = order[(y[order] == y[i]) & no_copy][: ldmlt._NEIGHBOURS]
        yield i, own, others


def soft_margin(P, Q, scale):
    """Return the votes of the similar and the dissimilar rows."""
    width = ldmlt._SOFTNESS * scale
    return np.exp(-P / width), np.exp((ldmlt._MARGIN * scale - Q) / width)


def anchor_unit(P, Q):
    return max(min(P.mean(), Q.mean()), ldmlt._LEAST_UNIT * Q.mean())


def naive_scatters(E, block, unit_of):
    """Sp and Sq, summed one triplet at a time."""
    Sp = Sq = 0
    for i, own, others in block:
        ps, qs = E[i] - E[own], E[i] - E[others]
        P, Q = np.sum(ps**2, axis=1), np.sum(qs**2, axis=1)
        scale = unit_of(P, Q)
        a, b = soft_margin(P, Q, scale)
        right = a.sum() / (a.sum() + b.sum())
        slope = right * (1 - right) / (right + ldmlt._DOUBT)
        for p, share_p in zip(ps, a / a.sum(), strict=True):
            for q, share_q in zip(qs, b / b.sum(), strict=True):
                Sp += (slope + ldmlt._PULL * right) * share_p * share_q * np.outer(p, p) / scale
                Sq += slope * share_p * share_q * np.outer(q, q) / scale
    return Sp, Sq


def naive_block_step(M, X, block, alpha, evidence=1, unit_of=anchor_unit):
    """The step of docs/ldmlt.md, with explicit roots and a true exponential."""
    root = sqrtm(M)
    Sp, Sq = evidence * np.array(naive_scatters(X @ root, block, unit_of))
    Sp *= np.trace(Sq) / np.trace(Sp)
    floor = ldmlt._FLOOR + ldmlt._FLOOR_SHARE * np.trace(Sq) / len(M)
    S = (Sp + Sq) / 2 + floor * np.eye(len(M))
    R = np.linalg.inv(sqrtm(S))
    step = expm(-2 * alpha * R @ (Sp - Sq) @ R)
    return root @ step @ root * np.trace(S) / np.trace(step @ S)


@pytest.fixture
def true_exponential(monkeypatch):
    monkeypatch.setattr(ldmlt, "_PARTS", 2**20)


@pytest.mark.parametrize("alpha", [0.05, 0.9])
@pytest.mark.parametrize(("n", "d"), [(50, 2), (50, 5), (14, 3)])
def test_the_cycles_are_naive_steps_and_the_mean_of_their_inverses(
    n, d, alpha, true_exponential, rng
):
    y = np.arange(n) % 3
    X = rng.normal(size=(n, d))
    X[:, 0] += 1.5 * y
    X[3] = X[0] + 0.001  # a near copy
    M = start = np.eye(d) + 0.3 * (1 - np.eye(d))
    inverses = 0
    for _ in range(3):
        block = [triplets for triplets in naive_block(embedded(X, M), y) if len(triplets[1])]
        for _ in range(ldmlt._STEPS):
            M = naive_block_step(M, X, block, alpha)
        inverses += np.linalg.inv(M)
    got = ldmlt.fit(X, y, init=start, alpha=alpha, max_iter=3, strength=1)
    assert_allclose(shape_of(got), shape_of(np.linalg.inv(inverses)), atol=2e-4)
    assert np.abs(shape_of(got) - shape_of(start)).max() > 0.005


def test_given_triplets_take_the_same_step(true_exponential, rng):
    X, y = hidden_classes(n=60)
    triplets, M = class_triplets(y, 80, rng), np.eye(8)
    for _ in range(3):
        block = [(i, [j], [k]) for i, j, k in triplets]
        M = naive_block_step(M, X, block, 0.3, 1 / ldmlt._NEIGHBOURS, lambda P, Q: (P + Q) / 2)
    got = ldmlt.fit_triplets(X, triplets, alpha=0.3, max_iter=3, init=np.eye(8))
    assert_allclose(shape_of(got), shape_of(M), atol=1e-5)


def test_a_step_in_a_few_parts_is_near_the_exponential(monkeypatch):
    X, y = hidden_classes()
    M = ldmlt.fit(X, y, max_iter=1, strength=1)
    monkeypatch.setattr(ldmlt, "_PARTS", 2**20)
    assert_near(M, ldmlt.fit(X, y, max_iter=1, strength=1), 0.05)


def test_the_weights_are_the_slopes_of_the_soft_loss(rng):
    D = rng.uniform(1, 3, size=(20, 2, ldmlt._NEIGHBOURS))
    by_kind = np.moveaxis(D, 0, 2)
    weights = ldmlt._weigh_triplets(by_kind, ldmlt._Block(None, None, None, by_kind > 0, None))
    weights = np.moveaxis(weights, 2, 0)

    def loss(moved):
        """An anchor's scale, and the weight of its pull, stay as they are at D."""
        total = 0
        for first, now in zip(D, moved, strict=True):
            a, b = (votes.sum() for votes in soft_margin(*now, anchor_unit(*first)))
            first_a, first_b = (votes.sum() for votes in soft_margin(*first, anchor_unit(*first)))
            pull = ldmlt._PULL * first_a / (first_a + first_b)
            total -= np.log(a / (a + b) + ldmlt._DOUBT) + pull * np.log(a)
        return ldmlt._SOFTNESS * total

    move = 1e-6 * rng.normal(size=D.shape)
    change = (loss(D + move) - loss(D - move)) / 2
    assert np.sum(weights * move * [[1], [-1]]) == pytest.approx(change, rel=1e-5)


def test_each_cycle_draws_a_new_sample():
    X, y = hidden_classes(n=20_000)
    seen = []
    ldmlt.fit(X, y, alpha=1e-9, standardize=False, callback=seen.append)  # M stays as it is
    assert np.std([progress.updates for progress in seen]) > 50


@pytest.mark.parametrize("groups", [None, np.arange(60) // 15], ids=["plain", "groups"])
def test_updates_counts_the_triplets_that_miss_their_margin(groups):
    X, y = hidden_classes(n=60)
    seen, D, missed = [], naive_distances(X), 0
    ldmlt.fit(X, y, groups=groups, standardize=False, strength=1, callback=seen.append)
    for i, own, others in naive_block(X, y, groups):
        rho = ldmlt._MARGIN * anchor_unit(D[i, own], D[i, others])
        missed += np.count_nonzero(D[i, others][:, None] - D[i, own] < rho)
    assert seen[0].updates == missed > seen[-1].updates


def test_with_fewer_rows_than_columns_only_their_span_is_learned(rng):
    y = np.arange(30) % 3
    X = rng.normal(size=(30, 70)) + y[:, None] * rng.normal(size=70) / 3
    M = ldmlt.fit(X, y, standardize=False)
    rest = null_space(X - X.mean(axis=0))
    assert_allclose(M @ rest, rest, atol=1e-9)
    assert nn_error(X, y, M) < nn_error(X, y) / 2


def wrong_labels(n, rng, share=0.25):
    """Ten round classes, which no metric can improve: n spoiled rows, and 2,000 clean ones."""
    y = np.arange(n + 2000) % 10
    X = rng.normal(size=(len(y), 16)) + rng.normal(size=(10, 16))[y]
    spoiled = np.where(rng.random(n) < share, rng.integers(10, size=n), y[:n])
    return X[:n], spoiled, partial(nn_error, X[n:], y[n:])


def test_long_training_moves_no_farther_than_the_usual_cycles(rng):
    X, y, error = wrong_labels(300, rng)
    usual, long = (ldmlt.fit(X, y, max_iter=cycles, strength=1) for cycles in (5, 100))
    assert np.linalg.cond(long) < 1.5 * np.linalg.cond(usual)
    assert error(long) < error() + 0.04


# ---- The check, and strength


@pytest.mark.parametrize("options", [{}, {"standardize": False}, ldmlt.PAPER, "init", "wide"])
def test_strength_is_a_power_relative_to_the_start(options, rng):
    X, y = hidden_classes(*((30, 50) if options == "wide" else (200, 8)))
    X *= np.linspace(1, 3, X.shape[1])
    start = np.diag(1 / X.var(axis=0))
    if options == "init":
        options = {"init": (start := random_metric(8, rng, 0.5, 2))}
    elif options in ("wide", {"standardize": False}):
        options, start = {"standardize": False}, np.eye(X.shape[1])
    root = sqrtm(start)
    learned = np.linalg.solve(root, np.linalg.solve(root, ldmlt.fit(X, y, strength=1, **options)).T)
    for t in (0, 0.4, 2):
        expected = root @ fractional_matrix_power(learned, t).real @ root
        got = ldmlt.fit(X, y, strength=t, **options)
        assert_allclose(shape_of(got), shape_of(expected), atol=1e-8)


@pytest.mark.parametrize("shape", [(120, 5), (44, 60)])
def test_any_strength_leaves_a_valid_metric(shape):
    X, y = hidden_classes(*shape)
    for strength in (5, 100, 1e300):
        assert np.isfinite(ldmlt.transform(X, ldmlt.fit(X, y, strength=strength))).all()


def test_on_wide_rows_strength_covers_the_columns_weights_too(rng):
    y = np.arange(80) % 2
    X = rng.normal(size=(80, 120)) + 3 * y[:, None] * (np.arange(120) < 3)
    none, half, full = (ldmlt.fit(X, y, strength=t) * X.var(axis=0) for t in (0, 0.5, 1))
    assert_allclose(none, np.eye(120), atol=1e-9)
    assert 1.5 < half[0, 0] < full[0, 0] / 1.5


def from_one_chunk(X, y, **options):
    return ldmlt.fit_stream([(X, y)], **options)


CHECKED = [ldmlt.fit, ldmlt.fit_regression, ldmlt.fit_compressed, from_one_chunk]


def check_of(fit, X, y, capsys, **options):
    """Return what the check says: the strength, its loss, the loss at 0, and the rows scored."""
    fit(X, y, verbose=True, **options)
    (line,) = (line for line in capsys.readouterr().err.splitlines() if "check" in line)
    return [float(number) for number in re.findall(r"\d[\d.e-]*", line)]


@pytest.mark.parametrize("fit", CHECKED)
def test_a_strength_skips_the_check_and_may_not_be_negative(fit, capsys):
    X, y = hidden_classes()
    start = np.diag(1 / X.var(axis=0))
    assert_allclose(shape_of(np.asarray(fit(X, y, strength=0))), shape_of(start), atol=1e-3)
    fit(X, y, strength=0.5, verbose=True)
    assert "held-out" not in capsys.readouterr().err
    _, loss, unlearned, _ = check_of(fit, X, y, capsys)
    assert loss < unlearned / 2
    for bad in (-0.1, np.nan, "1"):
        with pytest.raises(ValueError, match="strength"):
            fit(X, y, strength=bad)


@pytest.mark.parametrize(("n", "scored"), [(40, 40), (1024, 1024), (1100, 275), (50_000, 320)])
def test_the_check_scores_every_row_of_small_data_and_one_fold_of_large(n, scored, capsys):
    assert check_of(ldmlt.fit, *hidden_classes(n), capsys)[3] == pytest.approx(scored, abs=2)


@pytest.mark.parametrize("fit", CHECKED)
@pytest.mark.parametrize("n", [200, 3000])
def test_the_checked_fit_is_the_fit_at_the_strength_that_it_names(fit, n, capsys, rng):
    for X, y, *_ in (hidden_classes(n), wrong_labels(n, rng)):
        strength = check_of(fit, X, y, capsys)[0]
        assert_array_equal(np.asarray(fit(X, y)), np.asarray(fit(X, y, strength=strength)))


@pytest.mark.parametrize(
    ("fit", "n", "d"),
    [
        (ldmlt.fit, 300, 60),
        (ldmlt.fit, 1100, 250),
        (partial(ldmlt.fit_compressed, rank=60), 300, 60),
        (lambda X, y, **options: ldmlt.fit_stream(chunked(X, y, 60), **options), 300, 60),
    ],
    ids=["four folds", "one fold", "compressed", "stream"],
)
def test_the_check_spares_wrong_labels_most_of_the_harm(fit, n, d, rng):
    """The classes lie in 5 strong directions; the faint ones can only fit the wrong labels."""
    errors = []
    for _ in range(4):
        y = np.arange(n + 1000) % 10
        X = rng.normal(size=(len(y), d)) * np.where(np.arange(d) < 5, 1, 0.3)
        X[:, :5] += 3 * np.r_[np.eye(5), -np.eye(5)][y]
        X = X @ orthonormal(d, d, rng)
        spoiled = np.where(rng.random(n) < 0.4, rng.integers(10, size=n), y[:n])
        metrics = [fit(X[:n], spoiled, strength=t) for t in (0, None, 1)]
        errors.append([vote_error(X[:n], spoiled, X[n:], y[n:], M) for M in metrics])
    none, checked, full = np.mean(errors, axis=0)
    assert checked - none < 0.6 * (full - none)


def test_the_check_finds_columns_that_tell_only_together(capsys, rng):
    """The class is the product of three signs, among 97 columns of noise."""
    for _ in range(3):
        signs = rng.choice([-1, 1], size=(2000, 3))
        X = rng.normal(size=(2000, 100))
        X[:, :3] = signs + 0.25 * X[:, :3]
        _, loss, unlearned, _ = check_of(ldmlt.fit, X, signs.prod(axis=1), capsys, max_iter=1)
        assert loss < unlearned / 3


def vote_error(X, y, X_test, y_test, M):
    """The error of a vote of 5 neighbours."""
    voters = y[ldmlt.distances(X_test, X, M).argsort(axis=1)[:, :5]]
    return np.mean([np.bincount(votes).argmax() for votes in voters] != y_test)


def test_the_check_goes_beyond_1_only_for_a_dense_fit(capsys, rng):
    """One faint direction parts the classes, and the usual cycles do not stretch it enough."""
    y = np.arange(900) % 3
    X = rng.normal(size=(900, 8))
    X[:, 1] = X[:, 0] + 0.3 * y + 0.03 * X[:, 1]
    strengths = [check_of(fit, X, y, capsys, alpha=0.1)[0] for fit in CHECKED]
    assert strengths == [1.4, 1.4, 1, 1]


@pytest.mark.parametrize("n", [150, 600])
def test_matching_pairs_come_to_no_harm_where_the_start_is_right(n, rng):
    X, y, missed = matching_pairs(n, np.full(100, 2.0), rng)
    none, checked, full = (missed(ldmlt.fit(X, y, strength=t)) for t in (0, None, 1))
    assert checked - none < 0.2 * (full - none)


@pytest.mark.parametrize("sides", [False, True], ids=["plain", "two groups"])
def test_matching_pairs_keep_a_real_gain(sides, capsys, rng):
    X, y, missed = matching_pairs(300, np.repeat([0.3, 3], 10), rng)
    groups = np.arange(600) < 300 if sides else None
    strength, loss, *_ = check_of(ldmlt.fit, X, y, capsys, groups=groups, standardize=False)
    assert strength >= 0.7 and loss < 0.1  # a vote of 9 would lose 8 at best
    assert missed(ldmlt.fit(X, y, groups=groups)) < 0.1 * missed(np.eye(20))


def test_three_examples_a_class_keep_their_gain(rng):
    """What is learned serves only these classes, so holding out whole ones would hide it."""
    y = np.arange(1120) % 40
    X = rng.normal(size=(40, 200))[y] + 1.8 * rng.normal(size=(1120, 200))
    errors = []
    for strength in (0, None):
        M = ldmlt.fit(X[:120], y[:120], strength=strength)
        errors.append(np.mean(y[ldmlt.distances(X[120:], X[:120], M).argmin(axis=1)] != y[120:]))
    assert errors[1] < 0.65 * errors[0]


def test_when_learning_does_not_help_the_start_comes_back_with_one_warning(rng):
    X, y = hidden_classes()
    X[:, 1] += y  # so that the start leaves nothing to gain
    best, seen = ldmlt.fit(X, y, strength=2), []
    with pytest.warns(UserWarning, match="did not help") as caught:
        M = ldmlt.fit(X, y, init=best, callback=seen.append)
    assert [warning.filename for warning in caught] == [__file__]
    assert_allclose(shape_of(M), shape_of(best), atol=1e-7)
    assert_array_equal(seen[-1].metric, M)


def test_chained_warm_starts_do_not_drift(rng):
    X, y, error = wrong_labels(200, rng)
    M = first = ldmlt.fit(X, y)
    for seed in range(1, 12):
        M = ldmlt.fit(X, y, init=M, random_state=seed)
    assert error(M) < error(first) + 0.01


@pytest.mark.parametrize("size", [30, 60])
def test_a_chain_of_small_warm_starts_does_not_drift(size, rng):
    y = np.arange(40 * size) % 20
    X = rng.normal(size=(20, 16))[y] + 0.6 * rng.normal(size=(len(y), 16))
    M = None
    for rows in rng.permutation(len(y)).reshape(40, size):
        M = ldmlt.fit(X[rows], y[rows], init=M)
    assert nn_error(X, y, M) < nn_error(X, y) + 0.05


@pytest.mark.parametrize("fit", CHECKED)
def test_with_too_little_to_hold_out_a_part_of_the_metric_is_kept(fit, capsys):
    X, y = hidden_classes(n=36)
    M = fit(X, y, verbose=True)
    assert "too few to hold out" in capsys.readouterr().err
    assert_array_equal(np.asarray(M), np.asarray(fit(X, y, strength=0.4)))


@pytest.mark.parametrize(
    "sizes",
    [[1000] * 3 + [10] * 13, [1440] * 2 + [20] * 6, [2964, 12, 12, 12]],
    ids=["three", "two", "one"],
)
def test_very_unequal_groups_are_checked_on_any_seed(sizes, capsys):
    groups = np.repeat(np.arange(len(sizes)), sizes)
    X, y = hidden_classes(n=len(groups))
    for seed in range(8):
        said = check_of(ldmlt.fit, X, y, capsys, groups=groups, random_state=seed)
        _, loss, unlearned, scored = said
        assert loss < 0.7 * unlearned
        assert scored < 900  # of a sample of about 1,100, so that rows are left to learn from


def test_a_warm_start_too_small_to_check_counts_by_its_rows():
    X, y = hidden_classes(n=36)
    M = ldmlt.fit(X, y, init=np.eye(8))
    assert_array_equal(M, ldmlt.fit(X, y, init=np.eye(8), strength=36 / 1024))


def test_noise_seldom_moves_a_warm_start(capsys, rng):
    y, start = np.arange(60) % 2, np.eye(5)
    tables = rng.normal(size=(100, 60, 5))
    strengths = [check_of(ldmlt.fit, X, y, capsys, init=start)[0] for X in tables]
    assert np.count_nonzero(strengths) < 22


def test_a_long_stream_is_not_judged_by_its_reservoir(capsys):
    ldmlt.fit_stream(chunked(*hidden_classes(n=6000), 1000), verbose=True)
    assert "held-out" not in capsys.readouterr().err


# ---- strategy="ranking"


def clumped_classes(y, rng):
    """Column 0 orders the classes. In the others a class is clumps, which suit only neighbours."""
    clump = 6 * y + rng.integers(6, size=len(y))
    X = 3 * rng.normal(size=(clump.max() + 1, 6))[clump] + 0.2 * rng.normal(size=(len(y), 6))
    X[:, 0] = y + 0.15 * rng.normal(size=len(y))
    return X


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


def test_the_check_judges_ranking_by_average_precision(capsys, rng):
    y = np.arange(800) % 4
    X = clumped_classes(y, rng)
    unlearned = check_of(ldmlt.fit, X, y, capsys, strategy="ranking", standardize=False)[2]
    assert unlearned == pytest.approx(missed_precision(X, y), abs=0.02)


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


def test_held_out_labels_do_not_choose_the_directions(capsys, rng):
    """The labels are random, so only a basis that had seen them could predict them."""
    X, y = rng.normal(size=(200, 500)), np.arange(200) % 2
    _, loss, unlearned, _ = check_of(ldmlt.fit_compressed, X, y, capsys, rank=5)
    assert loss > 0.7 * unlearned


# ---- Label sets


def tagged(n, labels, rng, share=0.3):
    """Each label moves a row in the first 4 columns; the other 12 are noise, mixed into all."""
    Y = rng.random((n, labels)) < share
    X = rng.normal(size=(n, 16)) * np.repeat([0.2, 2], [4, 12])
    X[:, :4] += Y @ rng.normal(size=(labels, 4))
    return X @ orthonormal(16, 16, rng), Y


def labels_shared(X, Y, M=None):
    return np.sum(Y & Y[nearest_rows(X, M)]) / Y.sum()


@pytest.mark.parametrize("fit", [ldmlt.fit, ldmlt.fit_compressed])
@pytest.mark.parametrize(("n", "labels", "share"), [(600, 6, 0.3), (3000, 300, 0.004)])
def test_rows_that_share_labels_come_out_near(fit, n, labels, share, rng):
    X, Y = tagged(n, labels, rng, share)
    assert not Y.any(axis=1).all()  # some rows have no label
    M = fit(X, np.c_[Y, np.ones(n), np.zeros(n)])
    assert labels_shared(X, Y, M) > 1.5 * labels_shared(X, Y)


def label_errors(X, Y, M=None):
    return np.mean(Y[nearest_rows(X, M)] != Y, axis=0)


@pytest.mark.parametrize("strategy", ["nearest", "ranking"])
def test_none_of_many_common_labels_is_given_up(strategy, rng):
    X = rng.normal(size=(3000, 30))
    Y = X[:, :12] > 0
    weights = ldmlt.fit(X, Y, strategy=strategy).diagonal()
    assert weights[:12].min() > 1.5 * weights[12:].max()


def test_the_check_judges_label_sets_on_all_labels(capsys, rng):
    X = rng.normal(size=(600, 20))
    Y = np.c_[X[:, :2] > 0.5, rng.random((600, 6)) < 0.3]
    checks = np.array([check_of(ldmlt.fit, X, Y, capsys, random_state=seed) for seed in range(5)])
    assert checks[:, 0].min() >= 0.7
    assert np.ptp(checks[:, 2]) < 0.05 * checks[:, 2].mean()  # the same loss, whatever the seed


def test_each_cycle_combines_the_labels_anew(rng):
    X = rng.normal(size=(200, 6))
    Y = np.c_[X[:, :3] > 0, rng.random((200, 3)) < 0.5]
    seen = []
    ldmlt.fit(X, Y, alpha=1e-12, strength=1, max_iter=20, callback=seen.append)  # M stays put
    assert np.std([progress.updates for progress in seen]) > 50


def test_label_sets_with_groups_are_refused_only_if_no_label_lies_in_two(rng):
    X, groups = rng.normal(size=(100, 4)), np.arange(100) % 4
    shared = np.array([[1, 0, 1], [1, 1, 0], [0, 1, 1], [0, 0, 1]])[groups]
    for seed in range(20):
        M = ldmlt.fit(X, shared, groups=groups, strength=1, random_state=seed)
        assert np.isfinite(M).all()
    with pytest.raises(ValueError, match="no class lies in two groups"):
        ldmlt.fit(X, np.eye(4)[groups], groups=groups)


def test_label_sets_may_come_in_any_container(rng):
    pd = pytest.importorskip("pandas")
    X, Y = tagged(200, 8, rng)
    M, table = ldmlt.fit(X, Y), pd.DataFrame(Y)
    for same in (1.0 * Y, Y.tolist(), table, table.astype({0: int}), sparse.coo_matrix(Y)):
        assert_array_equal(ldmlt.fit(X, same), M)


def test_one_hot_labels_and_a_single_column_are_classes():
    X, y = hidden_classes()
    M = ldmlt.fit(X, y, strength=1)
    for same in (np.eye(3)[y], y[:, None], sparse.csr_array(y[:, None])):
        assert_array_equal(ldmlt.fit(X, same, strength=1), M)


def test_bad_label_sets(rng):
    X, Y = tagged(30, 3, rng)
    for y, message in (
        (2 * Y - 1, "0 and 1"),
        (Y * 0.5, "0 and 1"),
        (Y[1:], "30 rows"),
        (np.where(Y, np.nan, 0), "is nan"),
        (np.ones((30, 3)), "but not all"),
        ([["rock"], ["pop", "jazz"]] * 15, "MultiLabelBinarizer"),
        ([["rock", "pop"], ["pop", "jazz"]] * 15, "MultiLabelBinarizer"),
        ([{"rock"}, {"pop", "jazz"}] * 15, "MultiLabelBinarizer"),
    ):
        with pytest.raises(ValueError, match=message):
            ldmlt.fit(X, y)
    with pytest.raises(ValueError, match="for label sets"):
        ldmlt.fit(X, Y, **ldmlt.PAPER)


# ---- Regression


def hidden_target(n=600):
    X = np.random.default_rng(3).normal(size=(n, 10))
    return X, X[:, 0] - X[:, 1] + 0.5 * X[:, 2] ** 2


def neighbours_gap(X, target, M=None):
    return np.mean((target[nearest_rows(X, M)] - target) ** 2)


@pytest.mark.parametrize(
    "seen",
    [
        lambda t: t,
        lambda t: np.round(t).astype(int),
        lambda t: np.maximum(t, 2),
        lambda t: np.minimum(t, -1),
        lambda t: t > 0,
    ],
    ids=["plain", "whole numbers", "mostly the least", "mostly the most", "two values"],
)
def test_fit_regression_brings_near_targets_together(seen):
    X, target = hidden_target()
    M = ldmlt.fit_regression(X, seen(target))
    assert neighbours_gap(X, target, M) < 0.6 * neighbours_gap(X, target)


def test_regression_cuts_the_target_at_new_places_each_cycle():
    X, target = hidden_target()
    seen = []
    ldmlt.fit_regression(X, target, alpha=1e-9, strength=1, callback=seen.append)  # M stays put
    assert np.std([progress.updates for progress in seen]) > 100


def test_regression_takes_its_neighbours_from_other_groups(rng):
    """Within a subject the first column orders the target; only the second does across them."""
    subject, target = np.arange(1200) // 40, rng.normal(size=1200)
    X = np.c_[target + 5 * rng.normal(size=30)[subject], target + 0.5 * rng.normal(size=1200)]
    X = np.c_[X, 5 * rng.normal(size=(30, 4))[subject]]
    apart, mixed = (ldmlt.fit_regression(X, target, groups=g).diagonal() for g in (subject, None))
    assert apart[1] > 3 * apart[0] and mixed[1] < mixed[0]


def test_only_the_order_of_the_target_counts():
    X, target = hidden_target()
    assert_array_equal(ldmlt.fit_regression(X, np.exp(9 * target)), ldmlt.fit_regression(X, target))


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([2.5] * 4, "all are 2.5"),
        ([1, 2, np.nan, 3], r"y\[2\]"),
        (["1.5", "2", "n/a", "3"], "'n/a'"),
        (np.ones((4, 2)), "1-D"),
    ],
)
def test_bad_targets(y, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ldmlt.fit_regression(np.eye(4), y)


# ---- Distances


@pytest.mark.parametrize("first", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize("second", [np.asarray, sparse.coo_array])
def test_compressed_distances_are_those_of_the_dense_metric(first, second, rng):
    U, F = orthonormal(9, 3, rng), random_metric(3, rng, 0, 5)
    metric, X = ldmlt.CompressedMetric(U, F, rng.uniform(0.5, 9, 9)), rng.normal(size=(20, 9))
    D = ldmlt.distances(first(X[:8]), second(X), metric)
    assert_allclose(D, naive_distances(X, np.asarray(metric))[:8], rtol=0, atol=1e-11)
    assert D.min() >= 0


def test_distances_are_accurate_far_from_the_origin_and_in_any_units(rng):
    units = np.geomspace(1e-8, 1e8, 5)
    X = (rng.normal(size=(300, 5)) + 1e6) * units
    M = random_metric(5, rng, 0, 3) / np.outer(units, units)
    D = ldmlt.distances(X, X[:40], M)
    assert_allclose(D, naive_distances(X, M)[:, :40], rtol=0, atol=1e-9)
    assert D.min() >= 0


@pytest.mark.parametrize("kind", ["dense", "compressed", "sparse"])
def test_distances_of_a_table_to_itself_suit_tools_that_take_them_precomputed(kind, rng):
    X = rng.normal(size=(1100, 9)) + 3  # more than one block
    X[7] = X[1000]
    metric = ldmlt.CompressedMetric(orthonormal(9, 3, rng), np.diag([0.1, 2, 5]), np.full(9, 2.0))
    rows = sparse.csr_array(X) if kind == "sparse" else X
    D = ldmlt.distances(rows, rows.copy(), np.asarray(metric) if kind == "dense" else metric)
    assert_array_equal(D, D.T)
    assert not D.diagonal().any() and D[7, 1000] == 0
    assert_allclose(D, cdist(*[embedded(X, metric)] * 2, "sqeuclidean"), atol=1e-9)


@pytest.mark.parametrize("kind", ["dense", "compressed", "sparse"])
def test_distances_are_accurate_where_most_rows_hold_a_huge_code(kind, rng):
    X = rng.normal(size=(200, 4))
    X[:120, 2] = 999_999_999
    metric = ldmlt.CompressedMetric(orthonormal(4, 2, rng), np.diag([0.5, 3]), np.arange(1.0, 5))
    rows = sparse.csr_array(X) if kind == "sparse" else X
    D = ldmlt.distances(rows[100:], rows, np.asarray(metric) if kind == "dense" else metric)
    assert_allclose(D, naive_distances(X, np.asarray(metric))[100:], rtol=1e-9)


def test_distances_keep_sparse_rows_sparse(rng):
    n, d = 500, 50_000
    X = sparse.csr_matrix((np.ones(n * 20), rng.integers(d, size=n * 20), np.arange(n + 1) * 20))
    metric = ldmlt.CompressedMetric(orthonormal(X.shape[1], 3, rng), np.eye(3), np.ones(X.shape[1]))
    assert peak_bytes(lambda: ldmlt.distances(X[:100], X, metric)) < n * d * 8 / 20


def test_distances_refuse_columns_that_differ():
    with pytest.raises(ValueError, match="Y has 2 columns, but X has 3"):
        ldmlt.distances(np.eye(3), np.eye(2), np.eye(3))
    with pytest.raises(ValueError, match=r"Y\[0, 1\] is nan"):
        ldmlt.distances(np.eye(2), [[0, np.nan]], np.eye(2))
    table = pytest.importorskip("pandas").DataFrame(np.eye(2), columns=["age", "pay"])
    with pytest.raises(ValueError, match="'pay' in Y, but 'age' in X"):
        ldmlt.distances(table, table[["pay", "age"]], np.eye(2))


# ---- Streams


@pytest.mark.parametrize("size", [1, 100, 9000])
@pytest.mark.parametrize("by_class", [False, True])
def test_a_stream_learns_in_any_order_and_chunk_size(size, by_class):
    X, y = hidden_classes(n=9000 if size > 100 else 1500)
    X = X * 10.0 ** np.arange(-4, 4)
    order = np.argsort(y) if by_class else np.arange(len(y))
    M = ldmlt.fit_stream(chunked(X[order], y[order].astype(str), size))
    X, y = X[:600], y[:600]
    assert nn_error(X, y, M) < nn_error(X / X.std(axis=0), y) / 2


def test_a_streams_scale_comes_from_all_of_it(rng):
    X, y = rng.normal(size=(20_000, 4)), np.arange(20_000) % 2
    X[:15_000, 1] *= 5
    X[19_000:19_300, 2] = -9999
    X[:, 3] = np.arange(20_000) == 7
    weights = ldmlt.fit_stream(chunked(X, y, 1000), alpha=1e-9).diagonal()
    assert_allclose(weights / weights[0], [1, 1 / X[:, 1].var(), 1, 2], rtol=0.15)


def test_a_long_stream_lets_no_rare_flag_take_all_the_weight(rng):
    flags, numbers = rng.random((40_000, 10)) < 0.001, rng.normal(size=(40_000, 2))
    y = (numbers[:, 0] > 0) ^ flags.any(axis=1)
    weights = ldmlt.fit_stream(chunked(np.c_[numbers, flags], y, 1000)).diagonal()
    assert weights[2:].min() > 1e-3 * weights.max() and weights[0] > 1e-4 * weights.max()


def test_a_stream_may_reuse_its_buffer():
    X, y = hidden_classes()

    def reused():
        rows, labels = np.empty((5, X.shape[1])), np.empty(5, int)
        for rows[:], labels[:] in chunked(X, y, 5):
            yield rows, labels

    assert_array_equal(ldmlt.fit_stream(reused()), ldmlt.fit_stream(chunked(X, y, 5)))


def test_a_stream_resumes_from_init():
    X, y = hidden_classes(n=1000)
    M = ldmlt.fit(X, y)
    resumed = ldmlt.fit_stream([(X[:20], y[:20])], init=M)
    assert 0 < log_det_divergence(resumed, M) < 0.05 * log_det_divergence(np.eye(8), M)


def test_a_sparse_stream_learns_the_compressed_form():
    X, y = hidden_classes(n=2000)
    basis = ldmlt.incremental_svd([X], 8)
    metric = ldmlt.fit_stream(chunked(sparse.csr_matrix(X), y, 200), basis=basis)
    assert nn_error(X, y, metric) < nn_error(X, y) / 2
    assert isinstance(ldmlt.fit_stream(chunked(X, y, 500), init=metric), ldmlt.CompressedMetric)


def test_a_long_stream_with_ever_new_classes_keeps_its_size_and_health(monkeypatch, rng):
    monkeypatch.setattr(ldmlt, "_RESERVOIR", 200)

    def chunks(count):
        for at in range(count):
            y = np.arange(256) // 4
            X = rng.normal(size=(256, 3)) * [0.01, 1, 0] + rng.normal(size=(64, 1))[y] * [1, 0, 0]
            yield X, y + 64 * at

    ldmlt.fit_stream(chunks(300))  # compiles every kernel that the runs below need
    found = []
    short, long = (
        peak_bytes(lambda n=n: found.append(ldmlt.fit_stream(chunks(n)))) for n in (30, 300)
    )
    assert long < 1.1 * short
    assert found[1][0, 0] > 100 * found[1][1, 1] > 1e-6


@pytest.mark.parametrize(
    ("chunks", "message"),
    [
        ([], "empty"),
        ([(np.eye(3), [0, 0, 0])] * 2, "one class"),
        ([(np.eye(3), [0, 1, 2]), (np.eye(3), [3, 4, 5])], "own class"),
        ([(np.eye(3), [0, 0, 1]), (np.eye(2), [0, 1])], "chunk 1.*2 columns"),
        ([(np.eye(3), [0, 0, 1]), (np.eye(3), [0, None, 1])], r"chunk 1.*y\[1\]"),
        ([(np.eye(40), np.arange(40).clip(1) / 7)], "regression"),
        ([np.eye(3)], r"\(X, y\)"),
    ],
)
def test_bad_streams(chunks, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ldmlt.fit_stream(iter(chunks))


@pytest.mark.parametrize("unit", [1e-3, 1, 1e3])
@pytest.mark.parametrize("resumed", [False, True])
def test_a_column_may_begin_to_vary_late(unit, resumed, rng):
    X, y = hidden_classes(n=4000)
    X = np.c_[X, unit * rng.normal(size=(4000, 2))]
    X[:3600, -2:] = 0
    init = ldmlt.fit(X[:500], y[:500]) if resumed else None
    M = ldmlt.fit_stream(chunked(X, y, 250), init=init)
    X, y = X[3600:], y[3600:]
    assert nn_error(X, y, M) < nn_error(X / X.std(axis=0), y) / 2


@pytest.mark.parametrize("names", [list("hgfedcba"), list("abcdefgz")], ids=["order", "name"])
def test_columns_may_not_change_between_chunks(names):
    pd = pytest.importorskip("pandas")
    X, y = hidden_classes()
    tables = [X, pd.DataFrame(X, columns=list("abcdefgh")), X, pd.DataFrame(X, columns=names)]
    for call in (
        lambda: ldmlt.fit_stream((table, y) for table in tables),
        lambda: ldmlt.fit_stream(((table, y) for table in tables), basis=np.eye(8)),
        lambda: ldmlt.incremental_svd(tables, 2),
    ):
        with pytest.raises(ValueError, match="chunk 3.*'h'"):
            call()


@pytest.mark.parametrize("kind", [int, float])
def test_labels_that_turn_into_text_get_one_warning(kind):
    X, y = hidden_classes()
    with pytest.warns(UserWarning, match=r"\(str\)") as caught:
        ldmlt.fit_stream([(X, y.astype(kind)), *[(X, y.astype(str))] * 3])
    assert [warning.filename for warning in caught] == [__file__]
