"""The example scripts, and the scikit-learn transformer."""

import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ldmlt
import smml
from conftest import ROOT, hidden_classes


def test_the_list_of_examples_is_whole():
    listed = re.findall(r"\]\((\w+\.py)\)", (ROOT / "examples" / "README.md").read_text())
    assert sorted(listed) == sorted(path.name for path in ROOT.glob("examples/*.py"))


def run_example(name, folder):
    pytest.importorskip("sklearn")
    env = os.environ | {"PYTHONPATH": str(ROOT), "MPLBACKEND": "agg"}
    command = [sys.executable, str(ROOT / "examples" / f"{name}.py")]
    return subprocess.check_output(command, cwd=folder, env=env, text=True, timeout=600)


@pytest.mark.parametrize("name", ["before_after", "two_tasks", "disorder_by_cycle", "eigenvalues"])
def test_a_drawing_example(name, tmp_path):
    image = pytest.importorskip("matplotlib.image")
    run_example(name, tmp_path)
    assert image.imread(tmp_path / f"{name}.png").std() > 0.05


@pytest.mark.parametrize("name", ["retrieval", "sklearn_transformer", "dask_cluster"])
def test_an_example_beats_its_baseline(name, tmp_path):
    if name == "dask_cluster":
        pytest.importorskip("distributed")
    before, after = map(float, re.findall(r"([\d.]+)%", run_example(name, tmp_path))[:2])
    assert after > before


def test_the_teaching_example_draws_both_steps(tmp_path):
    image = pytest.importorskip("matplotlib.image")
    run_example("one_step", tmp_path)
    for name in ("triplet_update", "cayley_step"):
        assert image.imread(tmp_path / f"{name}.png").std() > 0.05


@pytest.fixture
def transformer(monkeypatch):
    pytest.importorskip("sklearn")
    monkeypatch.syspath_prepend(ROOT / "examples")
    return __import__("sklearn_transformer").MetricLearner


def test_a_grid_search_sets_the_transformers_options_singly(transformer):
    from sklearn.datasets import load_wine
    from sklearn.model_selection import GridSearchCV
    from sklearn.neighbors import KNeighborsClassifier
    from sklearn.pipeline import Pipeline

    X, y = load_wine(return_X_y=True)
    pipeline = Pipeline([("metric", transformer()), ("vote", KNeighborsClassifier())])
    grid = {"metric__standardize": [False, True], "metric__alpha": [1e-6], "metric__max_iter": [1]}
    search = GridSearchCV(pipeline, grid, cv=3).fit(X, y)
    assert np.diff(search.cv_results_["mean_test_score"]) > 0.15
    assert search.best_estimator_["metric"].n_iter_ == 1
    learner = transformer("smml", options={"gamma": 1, "loss": "hinge"}, gamma=5).fit(X, y)
    assert_allclose(learner.metric_, smml.fit(X, y, gamma=5, loss="hinge"))


@pytest.mark.parametrize("method", ["ldmlt", "smml", "regression"])
def test_a_rank_gives_that_many_columns_and_none_of_zeros(transformer, method):
    X, y = hidden_classes()
    for learner in (transformer(method, rank=2), transformer(method, options={"rank": 2})):
        E = learner.fit_transform(X, y)
        assert E.shape == (300, 2) and E.std(axis=0).all()
        assert len(learner.get_feature_names_out()) == 2


@pytest.mark.parametrize("method", ["ldmlt", "smml"])
@pytest.mark.parametrize("size", [0, -1, 1.5])
def test_the_transformer_checks_its_sizes(transformer, method, size):
    for name in ("rank", "n_components"):
        with pytest.raises((ValueError, TypeError), match=name):
            transformer(method, **{name: size}).fit(*hidden_classes())


@pytest.mark.parametrize("routing", [False, True])
def test_the_transformer_gets_its_folds_groups_in_a_pipeline(transformer, routing):
    from sklearn import config_context
    from sklearn.model_selection import GroupKFold, cross_validate
    from sklearn.neighbors import KNeighborsClassifier
    from sklearn.pipeline import make_pipeline

    (X, y), groups = hidden_classes(), np.arange(300) // 30
    given = {"groups": groups, "params": {"metriclearner__groups": groups}}
    given = {"params": {"groups": groups}} if routing else given
    with config_context(enable_metadata_routing=routing):
        pipeline = make_pipeline(transformer(), KNeighborsClassifier())
        found = cross_validate(pipeline, X, y, cv=GroupKFold(2), return_estimator=True, **given)
    train, _ = next(GroupKFold(2).split(X, y, groups))
    expected = ldmlt.fit(X[train], y[train], groups=groups[train])
    assert_allclose(found["estimator"][0][0].metric_, expected)


@pytest.mark.parametrize("is_beside", [True, False])
def test_the_transformer_works_inside_a_package(is_beside, tmp_path):
    pytest.importorskip("sklearn")
    (package := tmp_path / "mine").mkdir()
    shutil.copy(ROOT / "examples" / "sklearn_transformer.py", package)
    shutil.copy(ROOT / "smml.py", package if is_beside else tmp_path)
    code = """
import sys, numpy as np
from mine.sklearn_transformer import MetricLearner
MetricLearner("smml").fit(np.random.rand(20, 2), np.arange(20) % 2)
print(*(name for name in sys.modules if name.endswith("smml")))
"""
    used = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert used.split() == ["mine.smml" if is_beside else "smml"]


def test_the_transformer_takes_a_strategy(transformer):
    X, y = hidden_classes()
    learner = transformer(strategy="ranking").fit(X, y)
    assert_allclose(learner.metric_, ldmlt.fit(X, y, strategy="ranking"))


def test_the_transformer_wraps_fit_regression(transformer):
    X, _ = hidden_classes()
    learner = transformer("regression").fit(X, X[:, 2])
    assert_allclose(learner.metric_, ldmlt.fit_regression(X, X[:, 2]))


@pytest.mark.parametrize("method", ["ldmlt", "smml", "regression"])
def test_the_transformer_is_a_scikit_learn_estimator(transformer, method):
    pytest.importorskip("pandas")
    from sklearn.datasets import load_wine
    from sklearn.utils.estimator_checks import check_estimator

    check_estimator(transformer(method))
    X, y = load_wine(return_X_y=True, as_frame=True)
    table = transformer(method, n_components=2).set_output(transform="pandas").fit_transform(X, y)
    assert list(table) == ["metriclearner0", "metriclearner1"]
