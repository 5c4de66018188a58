"""The neighbour search that both modules hold, against a sort."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ldmlt
import smml


def naive_distances_to_neighbours(X, sample, anchor):
    D = np.sum((X - X[anchor]) ** 2, axis=1)
    is_similar = sample.classes == sample.classes[anchor]
    is_allowed = (sample.groups != sample.groups[anchor]) & (D > 0)
    Q = np.sort(D[is_allowed & ~is_similar])[:9]
    P = np.sort(D[is_allowed & is_similar & (0.03 * Q.sum() / 9 < D)])[:9]
    return P, Q


@pytest.mark.parametrize("module", [ldmlt, smml], ids=["ldmlt", "smml"])
@pytest.mark.parametrize("kind", ["plain", "groups", "copies", "near copies"])
@pytest.mark.parametrize(("n", "classes"), [(12, 2), (200, 60), (512, 3)])
def test_the_search_finds_what_a_sort_finds(n, classes, kind, module, rng):
    X, labels = rng.normal(size=(n, 10)), np.sort(np.arange(n) % classes)
    groups = rng.integers(4, size=n) if kind == "groups" else np.arange(n)
    if kind == "copies":
        X[n // 2 :: 2] = X[: n // 2 : 2]
    elif kind == "near copies":
        X[1::2] = X[::2] + 0.01
        labels[1::2] = labels[::2]
    X = X.astype(np.float32)
    sample = module._Sample(np.arange(n), labels, groups)
    _, anchors, near = module._near_triplets(X, sample, 2)

    for anchor in rng.choice(n, 40):
        P, Q = naive_distances_to_neighbours(X, sample, anchor)
        is_doubted = len(P) == len(Q) == 9 and P[0] > Q[-1]
        assert (anchor in anchors) == (len(P) > 0 and len(Q) > 0 and not is_doubted)
        for a in np.flatnonzero(anchors == anchor):
            for is_dissimilar, expected in enumerate([P, Q]):
                found, padding = np.split(near[is_dissimilar, :, a], [len(expected)])
                assert_allclose(np.sum((X[found] - X[anchor]) ** 2, axis=1), expected, rtol=1e-3)
                assert ((labels[found] != labels[anchor]) == is_dissimilar).all()
                assert (groups[found] != groups[anchor]).all()
                assert (padding == anchor).all()


@pytest.mark.parametrize("module", [ldmlt, smml], ids=["ldmlt", "smml"])
def test_in_a_large_sample_the_search_finds_the_nearest_and_nearly_all_the_next(module, rng):
    X, labels = rng.normal(size=(5000, 10)).astype(np.float32), np.arange(5000) // 500
    sample = module._Sample(np.arange(5000), labels, np.arange(5000))
    _, anchors, near = module._near_triplets(X, sample, 2, np.arange(0, 5000, 25))
    found = np.sum((X[near] - X[anchors]) ** 2, axis=3)
    expected = np.dstack([naive_distances_to_neighbours(X, sample, i) for i in anchors])
    assert_allclose(found[:, 0], expected[:, 0], rtol=2e-3)
    assert np.mean(np.isclose(found, expected, rtol=2e-3)) > 0.95
