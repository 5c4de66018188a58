"""Error, time and memory beside other tools."""

from pathlib import Path

import numpy as np

from benchmarks.data import LARGE, SMALL, Catalog, Dataset
from benchmarks.measure import Result, Settings, apart, digits, euclidean, here, progress, table

OURS = ["ldmlt.fit", "smml.fit"]
NCA, REFERENCE = "scikit-learn NCA", "mlpack LMNN"
PEERS = [NCA, REFERENCE, "metric-learn LMNN", "metric-learn ITML"]

Results = dict[str, dict[str, Result]]  # by set, then by method


def compare(data: Dataset, methods: list[str], settings: Settings, seeds: int) -> dict[str, Result]:
    folds = data.folds()
    results = {"Euclidean": here(euclidean, folds)}
    for name in methods:
        progress(f"{data.name}: {name}")
        cap = settings.cap * (10 if name == REFERENCE else 1)  # the speed ratios need its time
        results[name] = apart(name, folds, settings._replace(cap=cap), seeds if name in OURS else 1)
    return results


def quick(catalog: Catalog, settings: Settings) -> None:
    """Both modules beside Euclidean and NCA, on every set at hand."""
    rows = []
    for data in catalog.each(catalog.names):
        plain, *others = compare(data, [NCA, *OURS], settings, seeds=1).values()
        cells = [r.failure or f"{r.error:.2f} ({digits(r.seconds)} s)" for r in others]
        rows.append([data.name, "{} x {}".format(*data.X.shape), plain.error, *cells])
    table("5-NN error in % (time of one fit)", ["Set", "Size", "Euclidean", NCA, *OURS], rows)


def run(catalog: Catalog, settings: Settings) -> None:
    """error, time and peak memory beside NCA, LMNN and ITML"""
    last: Results = {}
    for title, names in (("Small", SMALL), ("Large", LARGE)):
        results = {d.name: compare(d, OURS + PEERS, settings, 3) for d in catalog.each(names)}
        if results:
            report(title, results)
            last = results
    if settings.plot and last:
        plot(last, settings.plot)


def geometric_mean(values: list[float]) -> float:
    return float(np.exp(np.mean(np.log(values))))


def report(title: str, results: Results) -> None:
    """Print one table for each measure; a summary needs a figure for every set."""
    for field, unit, last, summary, show in (
        ("error", "5-NN error in %", "mean", np.mean, "{:.2f}".format),
        ("seconds", "seconds for one fit", "geometric mean", geometric_mean, digits),
        ("memory", "peak memory added, MiB", "most", np.max, "{:,.0f}".format),
    ):
        rows = []
        for method in ["Euclidean"] * (field == "error") + OURS + PEERS:
            found = [each[method] for each in results.values()]
            cells = [r.failure or show(getattr(r, field)) for r in found]
            total = summary([getattr(r, field) for r in found])
            rows.append([method, *cells, "" if np.isnan(total) else show(float(total))])
        table(f"{title} sets: {unit}", ["", *results, last], rows)
    rows = []
    for method, peer in ((OURS[0], NCA), (OURS[0], REFERENCE), (OURS[1], REFERENCE)):
        ratios = [each[peer].seconds / each[method].seconds for each in results.values()]
        cells = ["" if np.isnan(x) else digits(x) for x in [*ratios, geometric_mean(ratios)]]
        rows.append([f"{method} against {peer}", *cells])
    table(f"{title} sets: times faster", ["", *results, "geometric mean"], rows)


def plot(results: Results, path: Path) -> None:
    """Draw each finished fit's error, as a share of the Euclidean one, against its time."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for number, method in enumerate(OURS + PEERS):
        done = [each for each in results.values() if not each[method].failure]
        if not done:
            continue
        seconds = [each[method].seconds for each in done]
        shares = [100 * each[method].error / each["Euclidean"].error for each in done]
        label = f"{method} ({len(done)} of {len(results)} sets)"
        axes.scatter(seconds, shares, s=22, color=f"C{number}", alpha=0.6, label=label)
        if len(done) == len(results):
            axes.scatter(
                geometric_mean(seconds), np.mean(shares), s=260, c=f"C{number}", marker="*"
            )
    axes.axhline(100, color="grey", linewidth=0.8)
    axes.set(xscale="log", xlabel="seconds for one fit", ylabel="5-NN error, % of Euclidean")
    axes.set_title("A dot for each set; a star for the mean if all finished")
    axes.legend(fontsize=8)
    figure.savefig(path, dpi=110)
