"""SMML's solvers against a semidefinite solver, and the block scheme against the plain step."""

from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
from sklearn.preprocessing import scale
from threadpoolctl import threadpool_limits

import smml
from benchmarks.data import Catalog, Dataset
from benchmarks.measure import Settings, digits, progress, table, timed
from benchmarks.methods import convex_metric, random_pairs

CASES = [
    ("squared_hinge", "frobenius", "batch"),
    ("squared_hinge", "frobenius", "online"),
    ("hinge", "frobenius", "batch"),
    ("squared_hinge", "logdet", "batch"),
    ("squared_hinge", "trace", "batch"),
]


def problem(data: Dataset) -> tuple[Any, ...]:
    """Return Z, similar, targets and gamma."""
    return *random_pairs(scale(data.X), data.y, 0), 300 * data.X.shape[1] / 900


def objective(task: tuple[Any, ...], U: np.ndarray, w: np.ndarray, loss: str, name: str) -> float:
    Z, similar, b, gamma = task
    r = np.maximum(np.where(similar, 1, -1) * ((Z @ U) ** 2 @ w - b), 0)
    penalty = w - np.log(w) - 1 if name == "logdet" else w if name == "trace" else (w - 1) ** 2
    return float(penalty.sum() + gamma * np.sum(r if loss == "hinge" else r * r))


def optimum(catalog: Catalog) -> None:
    rows = []
    for data in catalog.each(["wine", "ionosphere", "sonar"]):
        task, optima = problem(data), {}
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


def blocks(catalog: Catalog) -> None:
    for data in catalog.each(["usps"]):
        task, rows = problem(data), []
        solve = partial(smml.solve, *task[:3], gamma=task[3], solver="online")
        solve(block_size=24, callback=lambda p: True)
        for name, size in (("Unblocked", None), ("Blocks of 24", 24)):
            progress(f"usps: {name}")
            (U, w), seconds = timed(partial(solve, block_size=size, callback=lambda p: p[0] == 20))
            rows.append([name, seconds, f"{objective(task, U, w, *CASES[0][:2]):.6g}"])
        table("USPS, 256 columns, 20 online epochs", ["", "Seconds", "Objective"], rows)


def run(catalog: Catalog, settings: Settings) -> None:
    """SMML against CVXPY's optimum, and its block scheme"""
    if find_spec("cvxpy"):  # import it off the clock
        convex_metric(np.eye(2), np.ones(2, bool), np.ones(2), 1.0)
    with threadpool_limits(1):
        optimum(catalog)
        blocks(catalog)
