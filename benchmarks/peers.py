"""Error, time and memory beside other tools."""

from pathlib import Path

import numpy as np

from benchmarks.data import LARGE, MULTILABEL, RECORDS, REGRESSION, SMALL, Catalog, Dataset
from benchmarks.measure import Result, Settings, apart, digits, euclidean, here, progress, table

OURS = ["ldmlt.fit", "smml.fit"]
UNCHECKED = "ldmlt.fit, strength=1"
NCA, REFERENCE = "scikit-learn NCA", "mlpack LMNN"
PEERS = [REFERENCE, NCA, "Minibatch NCA", "Shrinkage LDA"]
SLOWEST = ["metric-learn LMNN", "metric-learn ITML"]  # too slow for the small sets' 25 folds

Results = dict[str, dict[str, Result]]  # by set, then by method


def compare(data: Dataset, methods: list[str], settings: Settings, seeds: int) -> dict[str, Result]:
    folds = data.folds()
    results = {"Euclidean": here(euclidean, folds)}
    for name in methods:
        progress(f"{data.name}: {name}")
        cap = settings.cap * (10 if name == REFERENCE else 1)  # the speed ratios need its time
        is_ours = name in (*OURS, UNCHECKED)
        results[name] = apart(name, folds, settings._replace(cap=cap), seeds if is_ours else 1)
    return results


def quick(catalog: Catalog, settings: Settings) -> None:
    """Both modules beside Euclidean and NCA, on every set at hand."""
    rows, results = [], []
    other_jobs = REGRESSION + MULTILABEL + RECORDS
    for data in catalog.each(name for name in catalog.names if name not in other_jobs):
        results.append(compare(data, [NCA, *OURS], settings, seeds=1))
        plain, *others = results[-1].values()
        cells = [r.failure or f"{r.error:.2f} ({digits(r.seconds)} s)" for r in others]
        rows.append([data.name, "{} x {}".format(*data.X.shape), plain.error, *cells])
    caption = "Held-out rows that 5 nearest neighbours get wrong, in % (seconds for one fit)"
    table(caption, ["Set", "Size", "Euclidean", NCA, *OURS], rows)
    if results:
        print(f"\n{conclusion(results)}")


def conclusion(results: list[dict[str, Result]]) -> str:
    """Sum up in a line, over the sets that every method finished."""
    done = [each for each in results if not any(r.failure for r in each.values())]
    if not done:
        return "No set was finished by every method; raise --cap to compare them."
    means = {name: np.mean([each[name].error for each in done]) for name in done[0]}
    ranking = ", ".join(
        f"{name} {means[name]:.2f}%" for name in sorted(means, key=means.__getitem__)
    )
    ratios = [each[NCA].seconds / each[OURS[0]].seconds for each in done]
    return (
        f"Mean error, best first: {ranking}. From set to set, NCA takes {digits(min(ratios))} to "
        f"{digits(max(ratios))} times as long as {OURS[0]}."
    )


def run(catalog: Catalog, settings: Settings) -> None:
    """error, time and peak memory beside LMNN, NCA, LDA and ITML"""
    last: Results = {}
    for title, names, peers in (("Small", SMALL, PEERS), ("Large", LARGE, PEERS + SLOWEST)):
        methods = [*OURS, UNCHECKED, *peers]
        results = {data.name: compare(data, methods, settings, 3) for data in catalog.each(names)}
        if results:
            report(title, results)
            last = results
    if settings.plot and last:
        plot(last, settings.plot)


def geometric_mean(values: list[float]) -> float:
    return float(np.exp(np.mean(np.log(values))))


def report(title: str, results: Results) -> None:
    """Print the errors and the costs; a summary needs a figure for every set."""
    errors, costs = [], []
    ours = geometric_mean([each[OURS[0]].seconds for each in results.values()])
    for method in next(iter(results.values())):
        found = [each[method] for each in results.values()]
        error, seconds, memory = np.array([r[:3] for r in found]).T
        errors.append([method, *(r.failure or r.error for r in found), error.mean()])
        typical = geometric_mean(list(seconds))
        summary = [
            "" if np.isnan(x) else digits(x) for x in (typical, typical / ours, memory.max())
        ]
        costs.append([method, *(r.failure or digits(r.seconds) for r in found), *summary])
    table(f"{title} sets: 5-NN error in %", ["", *results, "mean"], errors)
    head = ["", *results, "geometric mean", f"over {OURS[0]}", "most MiB added"]
    table(f"{title} sets: seconds for one fit", head, costs[1:])  # Euclidean costs nothing


def plot(results: Results, path: Path) -> None:
    """Draw each finished fit's error, as a share of the Euclidean one, against its time."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for number, method in enumerate(list(next(iter(results.values())))[1:]):
        done = [each for each in results.values() if not each[method].failure]
        if not done or method == UNCHECKED:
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
