"""What a release has promised: names, signatures and stored metrics."""

import inspect

import numpy as np
import pytest
from fits import (
    both,
    each,
)
from numpy.testing import assert_allclose

import ldmlt
import smml
from conftest import (
    hidden_classes,
)

FRIENDLY_KEYWORDS = "standardize random_state verbose callback"
SMML_KEYWORDS = "rank solver loss regularizer gamma max_iter tol block_size n_jobs"
CYCLE_KEYWORDS = f"strategy alpha max_iter tol init n_jobs {FRIENDLY_KEYWORDS}"
RELEASED = {  # the arguments that go by position, then the keywords; "!" marks a required one
    ldmlt.fit: ("X! y!", f"groups strength {CYCLE_KEYWORDS}"),
    ldmlt.fit_regression: ("X! y!", "groups strength" + CYCLE_KEYWORDS.removeprefix("strategy")),
    ldmlt.distances: ("X! Y! M!", ""),
    ldmlt.fit_triplets: ("X! triplets!", f"strength alpha max_iter init {FRIENDLY_KEYWORDS}"),
    ldmlt.fit_compressed: ("X! y!", f"groups strength rank basis {CYCLE_KEYWORDS}"),
    ldmlt.fit_stream: ("chunks!", f"strength basis alpha init n_jobs {FRIENDLY_KEYWORDS}"),
    ldmlt.components: ("M! n_components", "X"),
    ldmlt.transform: ("X! M!", "reduced"),
    ldmlt.update: ("M! X! triplets!", "rho! alpha!"),
    ldmlt.update_compressed: ("F! U! X! triplets!", "rho! alpha!"),
    ldmlt.disorder: ("X! y! M", "n_jobs"),
    ldmlt.select_triplets: ("X! y! M", "n_triplets strategy n_jobs random_state"),
    ldmlt.incremental_svd: ("chunks! rank!", ""),
    ldmlt.CompressedMetric: ("U! F! scale!", ""),
    smml.fit: ("X! y!", f"groups strategy init {SMML_KEYWORDS} {FRIENDLY_KEYWORDS}"),
    smml.fit_pairs: ("X! pairs! labels!", f"targets init {SMML_KEYWORDS} {FRIENDLY_KEYWORDS}"),
    smml.solve: (
        "Z! similar! targets!",
        SMML_KEYWORDS.replace("gamma", "gamma!") + " random_state verbose callback",
    ),
    smml.cayley: ("U! G! tau!", ""),
    smml.components: ("M! n_components", "X"),
    smml.transform: ("X! M!", ""),
}


@each("function", list(RELEASED))
def test_released_signatures_are_frozen(function):
    found = {}
    for name, parameter in inspect.signature(function).parameters.items():
        mark = "!" * (parameter.default is parameter.empty)
        found.setdefault(parameter.kind, []).append(name + mark)
    positional, keywords = RELEASED[function]
    assert found.pop(inspect.Parameter.POSITIONAL_OR_KEYWORD) == positional.split()
    assert set(found.pop(inspect.Parameter.KEYWORD_ONLY, [])) == set(keywords.split())
    assert not found


@both
def test_every_public_name_is_frozen(module):
    assert {getattr(module, name) for name in module.__all__ if name != "PAPER"} <= set(RELEASED)


def test_paper_and_the_callbacks_fields_are_frozen():
    assert ldmlt.PAPER == {"strategy": "dynamic", "max_iter": 10}
    assert smml.PAPER == {"solver": "online", "strategy": "random"}
    for module, last in ((ldmlt, "updates"), (smml, "objective")):
        seen = []
        module.fit(*hidden_classes(n=30, d=3), callback=seen.append)
        assert seen[0]._fields == ("iteration", "metric", last)


def test_metrics_stored_in_format_1_keep_their_distances(tmp_path):
    U, F, scale = np.array([[0.6], [0.8]]), np.array([[5.0]]), np.array([1.0, 2.0])
    M = np.array([[2.44, 0.96], [0.96, 0.89]])  # the same metric, worked out by hand
    np.savez(tmp_path / "compressed.npz", U=U, F=F, scale=scale)
    np.save(tmp_path / "dense.npy", M)
    with np.load(tmp_path / "compressed.npz") as file:
        stored = ldmlt.CompressedMetric(**file), np.load(tmp_path / "dense.npy")
    for metric in stored:
        assert_allclose(np.asarray(metric), M)
        assert np.sum(ldmlt.transform([[1, 1]], metric) ** 2) == pytest.approx(5.25)
