"""Every Python block of the manual, and every example, runs."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import ldmlt
import smml

pytest.importorskip("sklearn")
ROOT = Path(__file__).parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda p: p.name)
def test_a_pages_blocks_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in blocks(page):
        exec(compile(block, str(page), "exec"), names)
    assert np.isfinite(names["M"]).all()


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_and_private_names_exist(page):
    text = page.read_text()
    for target in re.findall(r"\]\(([^)#:]+)[)#]", text):
        assert (page.parent / target).exists(), target
    for name in re.findall(r"`(_[A-Za-z]\w+)", text):
        assert hasattr(ldmlt, name) or hasattr(smml, name), name


@pytest.mark.parametrize("module", [ldmlt, smml], ids=["ldmlt", "smml"])
def test_the_headers_example(module):
    names = {}
    exec(
        textwrap.dedent(
            re.search(r"^    import .*?\n\n", Path(module.__file__).read_text(), re.M | re.S)[0]
        ),
        names,
    )
    assert names["E"].shape[0] == 300


def run_example(name, folder):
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


@pytest.fixture
def transformer(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return __import__("sklearn_transformer").MetricLearner


@pytest.mark.parametrize("method", ["ldmlt", "smml"])
def test_the_transformer_is_a_scikit_learn_estimator(transformer, method):
    pytest.importorskip("pandas")
    from sklearn.datasets import load_wine
    from sklearn.utils.estimator_checks import check_estimator

    check_estimator(transformer(method))
    X, y = load_wine(return_X_y=True, as_frame=True)
    table = transformer(method, n_components=2).set_output(transform="pandas").fit_transform(X, y)
    assert list(table) == ["metriclearner0", "metriclearner1"]
