"""SMML's solvers against a semidefinite solver, in time and in the objective reached."""

from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
from sklearn.preprocessing import scale
from threadpoolctl import threadpool_limits

import smml
from benchmarks.data import Catalog
from benchmarks.measure import Settings, digits, maps_apart, progress, table, timed
from benchmarks.methods import TIMED_GAMMA, convex_metric, random_pairs
from benchmarks.papers import small_training_sets

CASES = [
    ("squared_hinge", "frobenius", "batch"),
    ("squared_hinge", "frobenius", "online"),
    ("hinge", "frobenius", "batch"),
    ("squared_hinge", "logdet", "batch"),
    ("squared_hinge", "trace", "batch"),
]
TABLE_2 = {38: 10, 66: 22, 152: 30}  # the paper's components, and the rows of a block


def problem(X: np.ndarray, y: np.ndarray) -> tuple[Any, ...]:
    """Return Z, similar, targets and gamma."""
    return *random_pairs(X, y, 0), TIMED_GAMMA * X.shape[1]


def objective(task: tuple[Any, ...], U: np.ndarray, w: np.ndarray, loss: str, name: str) -> float:
    Z, similar, b, gamma = task
    r = np.maximum(np.where(similar, 1, -1) * ((Z @ U) ** 2 @ w - b), 0)
    penalty = w - np.log(w) - 1 if name == "logdet" else w if name == "trace" else (w - 1) ** 2
    return float(penalty.sum() + gamma * np.sum(r if loss == "hinge" else r * r))


def optimum(catalog: Catalog) -> None:
    rows = []
    for data in catalog.each(["wine", "ionosphere", "sonar"]):
        task, optima = problem(scale(data.X), data.y), {}
        for loss, name, solver in CASES[: 2 if data.name == "sonar" else None]:
            progress(f"{data.name}: {loss}, {name}, {solver}")
            options: dict[str, Any] = {"loss": loss, "regularizer": name}
            solve = partial(smml.solve, *task[:3], gamma=task[3], solver=solver, **options)
            (U, w), seconds = timed(solve, 2)
            value = objective(task, U, w, loss, name)
            row = [data.name, loss, name, solver, f"{value:.6g}", digits(seconds)]
            if not find_spec("cvxpy"):
                rows.append([*row, "missing", "", ""])
                continue
            if (loss, name) not in optima:
                optima[loss, name] = timed(partial(convex_metric, *task, **options))
            (_, best), slow = optima[loss, name]
            rows.append([*row, digits(slow), f"{value / best - 1:+.3%}", digits(slow / seconds)])
    head = ["Set", "Loss", "Regulariser", "Solver", "Objective", "Ours, s", "CVXPY, s"]
    table("900 pairs at full rank", [*head, "Above CVXPY", "Times faster"], rows)


def race(X: np.ndarray, y: np.ndarray, block: int, settings: Settings) -> dict[str, str]:
    """Return each solver's seconds, with the objective that it reached."""
    task, cells = problem(X, y), {}

    def record(name: str, U: np.ndarray, w: np.ndarray, seconds: float) -> None:
        cells[name] = f"{digits(seconds)} ({objective(task, U, w, *CASES[0][:2]):,.0f})"

    maps, result = maps_apart("CVXPY, timed", [(X, y)], settings)
    cells["CVXPY"] = result.failure
    for L in maps:
        w, U = np.linalg.eigh(L.T @ L)
        record("CVXPY", U, w, result.seconds)
    solvers: dict[str, dict[str, Any]] = {
        "Batch": {},
        "Per pair": {"solver": "online"},
        "Per pair, in blocks": {"solver": "online", "block_size": block},
    }
    for name, options in solvers.items():
        solve = partial(smml.solve, *task[:3], gamma=task[3], **options)
        solve(callback=lambda progress: True)  # compiles off the clock
        (U, w), seconds = timed(solve)
        record(name, U, w, seconds)
    return cells


def table_2(catalog: Catalog, settings: Settings) -> None:
    for data in catalog.each(["usps"]):
        columns = []
        for width, block in TABLE_2.items():
            progress(f"usps: {width} components")
            fold = small_training_sets(data, 150, 2000, width)[0]
            columns.append(race(fold.X, fold.y, block, settings))
        rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
        head = ["", *(f"{width} components" for width in TABLE_2)]
        table("SMML table 2: seconds on USPS (the objective)", head, rows)


def run(catalog: Catalog, settings: Settings) -> None:
    """SMML against CVXPY's optimum, and the times of the paper's table 2"""
    if find_spec("cvxpy"):  # import it off the clock
        convex_metric(np.eye(2), np.ones(2, bool), np.ones(2), 1.0)
    with threadpool_limits(1):
        optimum(catalog)
        table_2(catalog, settings)
