"""The manual's code and links."""

import ast
import importlib
import re
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ldmlt
import smml
from conftest import ROOT, hidden_classes, missed_precision

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.fixture
def paper_copies(tmp_path, monkeypatch):
    """Follow the manual: copy each module, and delete the parts that it names."""
    for name in ("ldmlt", "smml"):
        page = (ROOT / "docs" / f"{name}.md").read_text()
        told = re.search(r"Copy `(.+?)` to `(.+?)`, and delete parts (.+?)\. .*? `(=+)`", page)
        source, copy, numbers, line = told.groups()
        parts = re.split(rf"^(?=# {line})", (ROOT / source).read_text(), flags=re.M)
        kept = [part for number, part in enumerate(parts) if str(number) not in numbers]
        assert len(kept) == 2
        (tmp_path / copy).write_text("".join(kept))
        monkeypatch.delitem(sys.modules, f"{name}_paper", raising=False)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.parametrize("name", ["ldmlt", "smml"])
def test_the_papers_part_learns_alone_from_labels_in_any_order(name, paper_copies, rng):
    wine = pytest.importorskip("sklearn.datasets").load_wine(return_X_y=True)
    order = rng.permutation(len(wine[1]))
    names = {"shuffled": (wine[0][order], 7 * wine[1][order])}
    block = blocks(ROOT / "docs" / f"{name}.md")[0]
    exec(block.replace("load_wine(return_X_y=True)", "shuffled"), names)
    X, y, M = names["X"], names["y"], names["M"]
    assert np.any(np.diff(y) < 0)
    assert missed_precision(X, y, M) < missed_precision(X, y) / 2


@pytest.mark.parametrize("name", ["ldmlt", "smml"])
def test_the_papers_part_uses_nothing_of_the_other_parts(name, paper_copies):
    copy = importlib.import_module(f"{name}_paper")
    paper = Path(copy.__file__).read_text().split("# ======== 2.")[1].partition("\n")[2]
    used = {node.id for node in ast.walk(ast.parse(paper)) if isinstance(node, ast.Name)}
    private = {word for word in vars(sys.modules[name]) if word.startswith("_")}
    assert used & private <= vars(copy).keys()


def test_the_papers_part_alone_gives_equation_8(paper_copies):
    copy = importlib.import_module("ldmlt_paper")
    metric = copy.CompressedMetric(np.eye(2, 1), np.array([[5.0]]), np.array([1.0, 2.0]))
    assert_allclose(np.asarray(metric), np.diag([5, 0.25]))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda p: p.name)
def test_a_pages_blocks_run_in_order(page, paper_copies, tmp_path, monkeypatch):
    pytest.importorskip("sklearn")
    pytest.importorskip("pandas")
    pytest.importorskip("matplotlib").use("agg")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    names = {}
    for block in blocks(page):
        exec(compile(block, str(page), "exec"), names)
    assert np.isfinite(np.asarray(names.get("M", names.get("rows")))).all()


def recipe(words):
    (block,) = (block for block in blocks(ROOT / "docs" / "recipes.md") if words in block)
    return block


def test_the_saving_recipe_takes_names_that_are_numbers(tmp_path, monkeypatch):
    pytest.importorskip("pandas")
    monkeypatch.chdir(tmp_path)
    X, y = hidden_classes()
    names = {"np": np, "ldmlt": ldmlt, "X": X, "M": smml.fit(X, y, rank=3)}
    names["metric"] = ldmlt.fit_compressed(X, y)
    wavelengths = "pd.DataFrame(X, columns=range(400, 416, 2))"
    exec(recipe("M.npz").replace('pd.DataFrame(X).add_prefix("pixel ")', wavelengths), names)
    assert list(names["M"].columns[:2]) == ["400", "402"] and names["E"].shape == (300, 3)


def test_the_manuals_pair_step_is_the_modules(paper_copies):
    pytest.importorskip("sklearn")
    names = {}
    for block in blocks(ROOT / "docs" / "smml.md"):
        exec(block, names)
    U, w = np.eye(13)[:, :3].copy(), np.ones(3)
    s, b, lambdas = np.array([[names["s"]], [names["b"]], [0.0]])
    shuffles = np.arange(13)[None]
    smml._pair_steps(
        U,
        w,
        names["z"][None],
        s,
        b,
        lambdas,
        np.arange(1),
        shuffles,
        13,
        names["gamma"],
        names["tau"],
    )
    assert_allclose(U, names["U_new"], atol=1e-12)
    assert_allclose(w, names["w"])


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_and_private_names_exist(page):
    text = page.read_text()
    for target in re.findall(r"\]\(([^)#:]+)[)#]", text):
        assert (page.parent / target).exists(), target
    for target, anchor in re.findall(r"\]\(([^)#:]*)#([^)]+)\)", text):
        headings = re.findall(r"^#+ (.*)", (page.parent / (target or page.name)).read_text(), re.M)
        assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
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
