"""Data and measures that the test files share."""

import tracemalloc

import numpy as np
import pytest
from scipy.spatial import KDTree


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


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
