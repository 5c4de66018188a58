"""The project as people meet it: the manual's code, the examples, and a module copied alone."""

import ast
import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
import time
import zipapp
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ldmlt
import smml
from conftest import hidden_classes

ROOT = Path(__file__).parent

# ---- The manual and the examples

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda p: p.name)
def test_a_pages_blocks_run_in_order(page, tmp_path, monkeypatch):
    pytest.importorskip("sklearn")
    pytest.importorskip("pandas")
    pytest.importorskip("matplotlib").use("agg")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    names = {}
    for block in blocks(page):
        exec(compile(block, str(page), "exec"), names)
    assert np.isfinite(np.asarray(names["M"])).all()


def recipe(words):
    (block,) = (block for block in blocks(ROOT / "docs" / "recipes.md") if words in block)
    return block


def recall(index, stored, queries, names):
    """The share of the 10 nearest rows under M that an index finds."""
    index.add(stored)
    nearest = ldmlt.distances(names["X_test"], names["X"], names["M"]).argsort()[:, :10]
    found = index.search(queries, 10)[1]
    return np.mean([np.isin(row, true) for row, true in zip(found, nearest, strict=True)])


def search_recipes(X, y):
    """Return the recall of the query-only recipe, exact and in HNSW, and of the serving one."""
    faiss = pytest.importorskip("faiss")
    names = {"np": np, "ldmlt": ldmlt, "X": X[100:], "X_test": X[:100]}
    names["M"] = ldmlt.fit(X[100:], y[100:])
    exec(recipe("norms.std()"), names)
    d = X.shape[1]
    graphs = faiss.IndexHNSWFlat(d + 1, 16, faiss.METRIC_INNER_PRODUCT), faiss.IndexHNSWFlat(d, 16)
    for graph in graphs:
        graph.hnsw.efSearch = 64
    exact = recall(faiss.IndexFlatIP(d + 1), names["stored"], names["queries"], names)
    approximate = recall(graphs[0], names["stored"], names["queries"], names)

    names["rows"] = ldmlt.distances(X[:1], X[100:], names["M"]).argsort()
    exec(recipe("at start-up"), names)
    queries = ((X[:100] - names["centre"]) @ names["L"].T).astype(np.float32)
    return exact, approximate, recall(graphs[1], names["stored"], queries, names)


def test_the_query_only_recipe_holds_in_an_hnsw_index_at_unit_length(rng):
    y = np.arange(4100) % 40
    X = rng.normal(size=(4100, 48)) + rng.normal(size=(40, 48))[y]
    assert min(search_recipes(X / np.linalg.norm(X, axis=1, keepdims=True), y)) > 0.85


def test_on_a_table_it_holds_only_in_exact_search_and_the_serving_recipe_holds_in_both():
    X, y = pytest.importorskip("sklearn.datasets").load_breast_cancer(return_X_y=True)
    exact, approximate, serving = search_recipes(X, y)
    assert min(exact, serving) > 0.95 and approximate < 0.7


def test_the_saving_recipe_takes_names_that_are_numbers(tmp_path, monkeypatch):
    pytest.importorskip("pandas")
    monkeypatch.chdir(tmp_path)
    X, y = hidden_classes()
    names = {"np": np, "ldmlt": ldmlt, "X": X, "M": smml.fit(X, y, rank=3)}
    names["metric"] = ldmlt.fit_compressed(X, y)
    wavelengths = "pd.DataFrame(X, columns=range(400, 416, 2))"
    exec(recipe("M.npz").replace('pd.DataFrame(X).add_prefix("pixel ")', wavelengths), names)
    assert list(names["M"].columns[:2]) == ["400", "402"] and names["E"].shape == (300, 3)


def test_the_manuals_pair_step_is_the_modules():
    pytest.importorskip("sklearn")
    names = {}
    for block in blocks(ROOT / "docs" / "smml.md"):
        exec(block, names)
    U, w = np.eye(13)[:, :3].copy(), np.ones(3)
    s, b, lambdas = np.array([[names["s"]], [names["b"]], [0.0]])
    shuffles = np.arange(13)[None]
    smml._pair_steps(
        U, w, names["z"][None], s, b, lambdas, shuffles, 13, names["gamma"], names["tau"]
    )
    assert_allclose(U, names["U_new"], atol=1e-12)
    assert_allclose(w, names["w"])


def test_the_list_of_examples_is_whole():
    listed = re.findall(r"\]\((\w+\.py)\)", (ROOT / "examples" / "README.md").read_text())
    assert sorted(listed) == sorted(path.name for path in ROOT.glob("examples/*.py"))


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


# ---- A module copied alone, however it is then imported and run

PRELUDE = """
import numpy as np
y = np.arange(40) % 2
X = np.random.default_rng(0).normal(size=(40, 3)) + y[:, None]
def show(module):
    print(*module.fit(X, y).ravel())
"""


@pytest.fixture(params=[ldmlt, smml], ids=["ldmlt", "smml"])
def module(request):
    return request.param


def check(module, folder, code, command=("main.py",), **variables):
    """Run `code` in a new process; each line that it shows must be the module's own result."""
    (folder / "main.py").write_text(PRELUDE + code)
    env = {key: value for key, value in os.environ.items() if not key.startswith("NUMBA_")}
    run = [sys.executable, "-W", "error::RuntimeWarning", *command]
    lines = subprocess.check_output(run, cwd=folder, env=env | variables, text=True, timeout=300)
    names = {}
    exec(PRELUDE, names)
    assert lines
    for line in lines.splitlines():
        expected = module.fit(names["X"], names["y"]).ravel()
        assert_allclose(np.array(line.split(), float), expected, atol=1e-5)


def test_renamed_in_a_package_under_two_names_and_by_path(module, tmp_path):
    package = tmp_path / "vendor"
    package.mkdir()
    (package / "__init__.py").touch()
    shutil.copy(module.__file__, package / "metric.py")
    check(module, tmp_path, "import sys; sys.path.append('vendor'); import metric; show(metric)")
    for _ in range(2):  # compiled, then from the cache
        check(module, tmp_path, "from vendor import metric; show(metric)")
    assert list(package.rglob("*.nbi"))
    by_path = """
from importlib.util import module_from_spec, spec_from_file_location
spec = spec_from_file_location("metric", "vendor/metric.py")
loaded = module_from_spec(spec)
spec.loader.exec_module(loaded)
show(loaded)
"""
    check(module, tmp_path, by_path)


def test_in_a_zipapp(module, tmp_path):
    (tmp_path / "app").mkdir()
    shutil.copy(module.__file__, tmp_path / "app" / "metric.py")
    (tmp_path / "app" / "__main__.py").write_text(PRELUDE + "import metric; show(metric)")
    zipapp.create_archive(tmp_path / "app")
    shutil.rmtree(tmp_path / "app")
    check(module, tmp_path, "", command=["app.pyz"])


def test_with_nowhere_to_write(module, tmp_path):
    shutil.copy(module.__file__, tmp_path / "metric.py")
    blocker = tmp_path / "__pycache__"  # a file in a folder's place stops even root
    blocker.touch()
    places = dict.fromkeys(["HOME", "XDG_CACHE_HOME"], str(blocker))
    check(module, tmp_path, "import metric; show(metric)", **places)
    assert not list(tmp_path.rglob("*.nbi"))


def test_without_the_compiler(module, tmp_path):
    shutil.copy(module.__file__, tmp_path / "metric.py")
    check(module, tmp_path, "import metric; show(metric)", NUMBA_DISABLE_JIT="1")


def test_from_threads_and_worker_processes(module, tmp_path):
    shutil.copy(module.__file__, tmp_path / "metric.py")
    code = """
import multiprocessing
from concurrent.futures import ThreadPoolExecutor
import metric
def job(_):
    metric.fit(np.tile(X, (60, 1)), np.tile(y, 60), n_jobs=2)  # enough rows to start threads
    return metric.fit(X, y).ravel()
if __name__ == "__main__":
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(job, range(3)))
    for method in {"fork", "spawn"} & set(multiprocessing.get_all_start_methods()):
        with multiprocessing.get_context(method).Pool(2) as pool:
            results += pool.map(job, range(2))
    for result in results:
        print(*result)
"""
    check(module, tmp_path, code)


@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")
@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("ldmlt", "m.fit(X, y, max_iter=10**6)"),
        ("ldmlt", "m.update(np.eye(200) / 2, X, triplets, rho=1e9, alpha=1e-9)"),
        ("smml", "m.fit(X, y, max_iter=10**6, tol=0, solver='online')"),
    ],
)
def test_ctrl_c_is_heard_in_the_middle_of_a_call(name, call):
    """Left alone, each call would run for many minutes."""
    code = f"""
import signal, numpy as np, {name} as m
signal.signal(signal.SIGINT, signal.default_int_handler)
X, y = np.random.default_rng(0).normal(size=(3000, 200)), np.arange(3000) % 5
triplets = np.arange(3 * 10**7, dtype=np.int32).reshape(-1, 3) % 3000 if "update" in {call!r} else 0
m.fit(X[:50, :3], y[:50], **m.PAPER), m.fit(X[:50, :3], y[:50])  # compiles the kernels
try:
    print(flush=True)
    {call}
except KeyboardInterrupt:
    raise SystemExit(7)
"""
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, stdout=subprocess.PIPE) as child:
        try:
            child.stdout.readline()
            time.sleep(3)
            child.send_signal(signal.SIGINT)
            assert child.wait(60) == 7
        finally:
            child.kill()


def test_the_header_and_the_imports(module):
    version = re.search('version = "(.*)"', (ROOT / "pyproject.toml").read_text())[1]
    assert module.__version__ == version
    for fact in (f"Version {version}", "MIT", "2014" if module is ldmlt else "2015"):
        assert fact in module.__doc__
    imported = set(re.findall(r"^(?:from|import) (\w+)", Path(module.__file__).read_text(), re.M))
    assert imported - sys.stdlib_module_names == {"numpy", "scipy", "numba"}


def test_the_code_that_both_modules_hold_is_identical():
    def definitions(module):
        text = Path(module.__file__).read_text()
        nodes = [n for n in ast.parse(text).body if isinstance(n, ast.FunctionDef | ast.ClassDef)]
        return {node.name: ast.get_source_segment(text, node) for node in nodes}

    ours, theirs = definitions(ldmlt), definitions(smml)
    own = {"fit", "transform", "_Progress", "_Plan"}
    twins = ours.keys() & theirs.keys() - own
    assert own <= ours.keys() & theirs.keys()
    assert {"components", "_jit", "_Space", "_check_array"} <= twins
    assert [name for name in twins if ours[name] != theirs[name]] == []


def test_the_sections_that_both_modules_hold_have_the_same_constants():
    ours, theirs = (
        re.findall(r"^# ---- [^\n]*in both modules\n.*?(?=^# ---- )", text, re.M | re.S)
        for text in (Path(module.__file__).read_text() for module in (ldmlt, smml))
    )
    assert ours and ours == theirs


def test_a_modules_tests_need_nothing_of_the_other(module, tmp_path):
    name = module.__name__
    for file in (f"{name}.py", f"test_{name}.py", "conftest.py"):
        shutil.copy(ROOT / file, tmp_path)
    (tmp_path / ("smml.py" if module is ldmlt else "ldmlt.py")).write_text("raise ImportError")
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q"]
    assert f"test_{name}.py::" in subprocess.check_output(command, cwd=tmp_path, text=True)
