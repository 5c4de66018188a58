"""Put the scores into words, and draw the picture. did_it_help.py uses this."""

from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.decomposition import PCA
from table_scores import LEARNERS, NEIGHBOURS
from table_task import Task

CLEAR_LEAD = 1  # in points
MOST_SHOWN = 15  # columns in the picture
SHORT_NAME = " {!s:.30}"  # in the picture; without the space, a legend hides names such as _oak
COLOURS = 10  # that matplotlib has for classes
BOTH_WAYS = """
Rows near each other in the table are more alike than their labels explain, so both ways were tried.
A metric counts as a help only if both show it. Where they differ:
- Believe the stretches if the rows are in time order, or come in recordings or batches: shuffling
  lets a row's neighbours give its label away. If a class is one recording, stretches flatter too.
- Believe the shuffled rows if each row is a case of its own, and the table was only sorted.
To run one way alone, give --order time or --order independent. Until then, the stretches give the
figures below, the picture, any saved model and the scores that the function returns."""


def print_scores(task: Task, label: str, summaries: dict[str, pd.DataFrame]) -> None:
    if task.kind == "classes":
        shares = pd.Series(task.labels, dtype=str).value_counts(normalize=True)
        reading = (
            f"{len(shares)} classes.\n"
            f"Always guessing {shares.idxmax()!r} is right in {shares.max():.1%} of rows"
        )
        measure = "Balanced accuracy (% of held-out rows classed right, averaged over classes)"
    else:
        reading = "a number"
        measure = "% of the held-out rows' variance explained"
    print(
        f"{len(task.y):,} rows; {label!r} is read as {reading}.\n"
        f"Read as categories: {task.reader.categorical}\n\n"
        f"{measure},\nand the gain over no learning with its 95% interval.\n"
        f"The first {len(LEARNERS[task.kind])} rows ask the {NEIGHBOURS} nearest neighbours."
    )
    for way, summary in summaries.items():
        print(f"\nHolding out {way}:")
        print(summary.round(1).to_string(na_rep=""))
    if len(summaries) > 1:
        print(BOTH_WAYS)


def print_advice(decisive: pd.Series, label: str, scores: pd.Series, winner: str) -> None:
    for name, points in decisive.items():
        print(
            f"{name!r} alone nearly decides {label!r}: it scores {points:.1f}. "
            "If it would not be known before the label is, name it with --drop."
        )
    leads = scores.iloc[:-1] - scores[winner]  # the last row is the constant guess
    if leads.max() >= CLEAR_LEAD:
        print(
            f"{leads.idxmax().capitalize()} leads the best neighbour vote by {leads.max():.1f} "
            "points. If you need predictions and no neighbours, try it."
        )


def conclusion(name: str, rows: pd.DataFrame, decisive: pd.Series) -> str:
    """Return the verdict, with what must be quoted beside it. `rows` has one for each way."""
    gain = ", and ".join(
        f"{row['gain']:+.1f} points, between {row['from']:+.1f} and {row['to']:+.1f}, on {way}"
        for way, row in rows.iterrows()
    )
    gain += "."
    if len(decisive):
        gain += f" That holds only if {decisive.idxmax()!r} is fair to use:"
        gain += " it nearly gives the label."
    if all(rows["from"] > 0):
        return f"A learned metric helps here: {name} changes the score by {gain}"
    if all(rows["to"] < 0):
        return f"A learned metric does harm here: at best, {name} changes the score by {gain}"
    return f"These rows do not show that a learned metric helps: {name} gives {gain}"


@matplotlib.rc_context({"text.parse_math": False, "text.usetex": False})  # a $ is only a $
def draw(
    views: dict[str, np.ndarray],
    labels: pd.Series,
    kind: str,
    importance: pd.Series,
    path: str | Path,
) -> None:
    """Draw the held-out rows as each metric sees them, and the columns' importance."""
    figure = Figure(figsize=(13, 4.2), layout="constrained")
    *panels, bars = figure.subplots(1, 3)
    for panel, name in zip(panels, views, strict=True):
        draw_rows(panel, views[name], labels, kind)
        panel.set(title=f"Held-out rows, {name}", xticks=[], yticks=[])
    title = SHORT_NAME.format(labels.name)
    if kind == "number":
        figure.colorbar(panel.collections[0], label=title)
    elif labels.nunique() <= COLOURS:
        panel.legend(title=title, fontsize=8)

    top = importance.head(MOST_SHOWN)
    bars.barh(range(len(top)), top, tick_label=top.index.map(SHORT_NAME.format), color="grey")
    bars.invert_yaxis()
    bars.set(title="Which columns matter", xlabel="points lost when the column is shuffled")
    figure.savefig(path)
    print(f"Wrote {path}.")


def draw_rows(panel: Axes, E: np.ndarray, labels: pd.Series, kind: str) -> None:
    """Draw the rows along the two directions in which they spread most."""
    E = np.column_stack([E, np.zeros(len(E))])  # so that one column can be drawn
    across, up = PCA(2, random_state=0).fit_transform(E).T
    if kind == "number":
        panel.scatter(across, up, c=labels, s=14)
        return
    for value in labels.value_counts().index:  # the rarest class lies on top
        members = labels == value
        panel.scatter(across[members], up[members], s=14, label=SHORT_NAME.format(value))
