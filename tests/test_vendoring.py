"""A module copied alone, however it is then imported and run."""

import ast
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import zipapp
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ldmlt
import smml
from conftest import ROOT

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


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's cache folder")
def test_beside_a_file_that_cannot_be_written_the_cache_goes_to_the_home_folder(module, tmp_path):
    shutil.copy(module.__file__, tmp_path / "metric.py")
    (tmp_path / "__pycache__").touch()
    places = {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / ".cache")}
    check(module, tmp_path, "import metric; show(metric)", **places)
    assert list((tmp_path / ".cache" / "numba").rglob("*.nbi"))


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
        ("ldmlt", "m.fit(X, y, strategy='dynamic', max_iter=10**6)"),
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
    own = {"fit", "transform", "_Progress", "_Labels", "_Options", "_check_options", "_run"}
    own |= {
        "_fit_given",
        "_with_directions",
        "_Start",
        "_in_callers_units",
    }
    twins = ours.keys() & theirs.keys() - own
    assert own <= ours.keys() & theirs.keys()
    assert {"components", "_jit", "_least_keys", "_closed_form", "_check_array"} <= twins
    assert [name for name in twins if ours[name] != theirs[name]] == []


def test_the_sections_that_both_modules_hold_have_the_same_constants():
    ours, theirs = (
        re.findall(r"^# ---- [^\n]*in both modules\n.*?(?=^# (?:----|====))", text, re.M | re.S)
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
