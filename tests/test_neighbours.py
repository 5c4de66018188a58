"""The neighbour search that both modules hold, against a sort."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

import ldmlt
import smml


def naive_distances_to_neighbours(X, sample, anchor):
    D = cdist(X[[anchor]], X, "sqeuclidean")[0]
    is_similar = sample.labels == sample.labels[anchor]
    is_allowed = (sample.groups != sample.groups[anchor]) & (D > 0)
    Q = np.sort(D[is_allowed & ~is_similar])[:9]
    P = np.sort(D[is_allowed & is_similar & (0.03 * Q.mean() < D)])[:9]
    return P, Q


@pytest.mark.parametrize("module", [ldmlt, smml], ids=["ldmlt", "smml"])
@pytest.mark.parametrize("kind", ["plain", "groups", "copies", "near copies", "two sites"])
@pytest.mark.parametrize(("n", "classes"), [(12, 2), (200, 60), (700, 3), (2100, 10)])
def test_the_search_finds_what_a_sort_finds(n, classes, kind, module, rng):
    X, labels = rng.normal(size=(n, 10)), np.sort(np.arange(n) % classes)
    groups = rng.integers(4, size=n) if kind == "groups" else np.arange(n)
    if kind == "copies":
        X[n // 2 :: 2] = X[: n // 2 : 2]
    elif kind == "near copies":
        X[1::2] = X[::2] + 0.01
        labels[1::2] = labels[::2]
    elif kind == "two sites":
        X[::2] += 1e4
    sample = module._sample_of(np.arange(n), labels, groups)
    _, neighbours = module._search(X, sample, 2)

    for a in rng.choice(len(sample.anchors), 40):
        anchor = sample.anchors[a]
        for row_kind, expected in enumerate(naive_distances_to_neighbours(X, sample, anchor)):
            found = neighbours.found[row_kind, :, a]
            near = neighbours.near[row_kind, found, a]
            assert_allclose(np.sum((X[near] - X[anchor]) ** 2, axis=1), expected, rtol=1e-3)
            assert_allclose(neighbours.distances[row_kind, found, a], expected, rtol=1e-3)
            assert ((labels[near] != labels[anchor]) == row_kind).all()
            assert (groups[near] != groups[anchor]).all()
