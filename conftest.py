"""Data and measures that the test files share."""

import re
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

ROOT = Path(__file__).parent


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def orthonormal(d, p, rng):
    return np.linalg.qr(rng.normal(size=(d, p)))[0]


def random_metric(d, rng, low, high):
    U = orthonormal(d, d, rng)
    M = U * rng.uniform(low, high, d) @ U.T
    return (M + M.T) / 2


def hidden_classes(n=300, d=8):
    """Three classes, apart only in the difference of two noisy columns: scaling cannot help."""
    y = np.arange(n) % 3
    X = np.random.default_rng(1).normal(size=(n, d))
    X[:, 1] = X[:, 0] + 0.5 * (y - 1) + 0.08 * X[:, 1]
    return X, y


def embedded(X, M=None):
    """Map rows to where Euclidean distance is the distance under M, using neither module."""
    if M is None:
        return X
    M = np.asarray(M)
    root = np.sqrt(M.diagonal()) + 1e-200
    values, vectors = np.linalg.eigh(M / root / root[:, None])
    return (X - np.median(X, axis=0)) * root @ (vectors * np.sqrt(values.clip(0)))


def nearest_rows(X, M=None):
    E = embedded(X, M)
    return KDTree(E).query(E, 2)[1][:, 1]


def nn_error(X, y, M=None):
    """The leave-one-out error of the nearest neighbour."""
    return np.mean(y[nearest_rows(X, M)] != y)


def vote_error(X, y, X_test, y_test, M):
    """The error of a vote of 5 neighbours."""
    E = embedded(np.r_[X, X_test], M)
    voters = y[cdist(E[len(X) :], E[: len(X)]).argpartition(5)[:, :5]]
    return np.mean([np.bincount(votes).argmax() for votes in voters] != y_test)


def class_triplets(y, m, rng):
    i, j, k = rng.integers(len(y), size=(3, 12 * m))
    return np.column_stack([i, j, k])[(y[i] == y[j]) & (y[i] != y[k]) & (i != j)][:m]


def shape_of(M):
    return M / np.trace(M)


def missed_precision(X, y, M=None):
    """1 less the mean average precision, each row querying the others."""
    E = embedded(X, M)
    hits = y[cdist(E, E).argsort()[:, 1:]] == y[:, None]
    precision = hits.cumsum(axis=1) / np.arange(1, len(y))
    return 1 - np.mean(np.sum(hits * precision, axis=1) / hits.sum(axis=1))


def matching_pairs(n, noise, rng):
    """n documents, then a noisy query for each; and how many of 1,000 new queries miss theirs."""
    documents = rng.normal(size=(n + 1000, len(noise)))
    queries = documents + noise * rng.normal(size=documents.shape)

    def missed(M):
        E = embedded(np.r_[queries[n:], documents[n:]], M)
        found = cdist(E[:1000], E[1000:]).argmin(axis=1)
        return np.mean(found != np.arange(1000))

    return np.r_[documents[:n], queries[:n]], np.arange(2 * n) % n, missed


def as_pairs(triplets):
    """Return the pairs that some triplets hold, and which of them are similar."""
    similar = np.arange(2 * len(triplets)) < len(triplets)
    return np.r_[triplets[:, :2], triplets[:, ::2]], similar


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def naive_distances(X, M=None):
    Z = X[:, None] - X
    return np.einsum("ijk,kl,ijl->ij", Z, np.eye(X.shape[1]) if M is None else M, Z)


def log_det_divergence(A, B):
    ratio = A @ np.linalg.inv(B)
    return np.trace(ratio) - np.linalg.slogdet(ratio)[1] - len(A)  # (5)


def chunked(X, y, size):
    return ((X[at : at + size], y[at : at + size]) for at in range(0, len(y), size))


def assert_near(got, expected, share):
    assert np.linalg.norm(got - expected) < share * np.linalg.norm(expected)


def wrong_labels(n, rng, share=0.25):
    """Ten round classes, which no metric can improve: n spoiled rows, and 2,000 clean ones."""
    y = np.arange(n + 2000) % 10
    X = rng.normal(size=(len(y), 16)) + rng.normal(size=(10, 16))[y]
    spoiled = np.where(rng.random(n) < share, rng.integers(10, size=n), y[:n])
    return X[:n], spoiled, partial(nn_error, X[n:], y[n:])


def check_of(fit, X, y, capsys, **options):
    """Return what the check says: the strength, its loss, the loss at 0, and the rows scored."""
    fit(X, y, verbose=True, **options)
    (line,) = (line for line in capsys.readouterr().err.splitlines() if "check" in line)
    return [float(number) for number in re.findall(r"\d[\d.e-]*", line)]


def clumped_classes(y, rng):
    """Column 0 orders the classes. In the others a class is clumps, which suit only neighbours."""
    clump = 6 * y + rng.integers(6, size=len(y))
    X = 3 * rng.normal(size=(clump.max() + 1, 6))[clump] + 0.2 * rng.normal(size=(len(y), 6))
    X[:, 0] = y + 0.15 * rng.normal(size=len(y))
    return X


REGULARIZERS = {
    "frobenius": lambda w: np.sum((w - 1) ** 2),
    "logdet": lambda w: np.sum(w - np.log(w) - 1),
    "trace": np.sum,
}


def stop_after(seen):
    return lambda progress: seen.append(progress) or True
