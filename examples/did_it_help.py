"""Does a learned metric help on your table, by how much, and through which columns?

    python did_it_help.py                      # on scikit-learn's wines
    python did_it_help.py visits.csv diagnosis patient --drop ward --save model.joblib

From Python, call `did_it_help(frame, "diagnosis", "patient")`. Name the group column if a
subject has several rows: a plain cross-validation flatters such data. It does the same to rows
in time order, so a table that shows an order is also scored on whole stretches.

To use it elsewhere, copy this file with table_*.py, read_table.py, ldmlt.py and smml.py.
"""

import argparse
import io
import operator
import sys
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import pandas as pd
import table_model
import table_scores
from read_table import read_table
from sklearn import config_context
from sklearn.datasets import load_wine
from sklearn.pipeline import make_pipeline
from table_model import MOST_LISTED, NOTHING
from table_report import conclusion, draw, print_advice, print_scores
from table_task import KINDS, ORDERS, Task, find_columns, kind_of, task_of, ways_of

DECISIVE_SCORE = 90  # of one column alone

# Warnings that every fold would repeat. The report says what the user needs of them.
HUSHED = (
    "learning did not help|the steps on different samples|The least populated class"
    "|The number of unique classes|y_pred contains classes|A single label was found"
    "|lbfgs failed to converge"
)

# A saved model holds compiled code, which would crash another Python. So loading runs this first.
VERSION_CHECK = """
import sys
if sys.version_info[:2] != saved_by:
    raise RuntimeError(
        "this model was saved by Python %d.%d, and cannot run on Python %d.%d: save it again "
        "there with did_it_help.py" % (*saved_by, *sys.version_info[:2])
    )
"""


@config_context(transform_output="default", enable_metadata_routing=False)
def did_it_help(
    table: pd.DataFrame,
    label: str,
    group: str | None = None,
    *,
    kind: str | None = None,
    order: str | None = None,
    picture: str | Path = "did_it_help.png",
    drop: str | Iterable[str] = (),
    keep: str | Iterable[str] = (),
    save: str | Path | None = None,
) -> tuple[pd.DataFrame, pd.Series]:
    """Print the verdict and draw the picture; return the scores and the columns' importance.

    The scores have a row for each metric; the other models are only printed.

    `kind` is "classes" or "number"; by default the label's values decide. `drop` names columns
    to leave out. `keep` names columns to use although they look like row numbers, names, dates
    or free text. `save` is a file for the neighbour vote that scored best, fitted on all rows.
    That pipeline takes raw rows, and its `known_rows_` holds the rows that it was fitted on.

    `order` is "time", to hold out whole stretches, or "independent", to hold out shuffled rows.
    By default a table that shows an order is scored both ways, and the stretches give the result.
    """
    ways = ways_of(task_of(table, label, group, kind, drop, keep), order)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", HUSHED)
        summaries = {}
        for way, task in ways.items():
            splits = table_scores.splits_of(task)
            scores, models = table_scores.try_models(task, splits)
            summaries[way] = table_scores.gains(scores, task.folds)

        # From here on, the task, the splits and the models are those of the last way.
        summary = summaries[way]
        metrics = summary.loc[table_scores.LEARNERS[task.kind]]
        best = metrics["gain"].idxmax()  # of the learned metrics
        winner = metrics["score"].idxmax()  # which may be no learning

        first_repeat = splits[: task.folds]
        importance = table_scores.importance_of_columns(task, first_repeat, models[best])
        alone = table_scores.scores_of_single_columns(task, first_repeat)
        decisive = alone[alone >= DECISIVE_SCORE].nlargest(MOST_LISTED)

        print_scores(task, label, summaries)
        print(f"\nPoints lost when a column is shuffled, under {best}:")
        print(importance.head(MOST_LISTED).round(1).to_string(), end="\n\n")
        print_advice(decisive, label, summary["score"], winner)
        try:
            if save is not None:
                save_model(task, winner, save)
                print(
                    f"Wrote {save}: the neighbour vote with {winner}, which scored best on {way}, "
                    "and the table's rows."
                )
            _, test = splits[0]
            views = {name: models[name][0][:-1].transform(task.X[test]) for name in (NOTHING, best)}
            draw(views, pd.Series(task.labels[test], name=label), task.kind, importance, picture)
        finally:  # a file that cannot be written must not cost the verdict
            print(conclusion(best, pd.concat(summaries).xs(best, level=1), decisive))
    return metrics, importance


class OnLoading:
    """A call that is pickled in place of its result, and made when the pickle is loaded."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.call


def save_model(task: Task, name: str, path: str | Path) -> None:
    """Fit one vote on all rows, and store it with its code, for `joblib.load`."""
    vote = table_scores.model_for(name, task)
    vote.fit(task.X, task.labels, learnedmetric__groups=task.groups)
    model = make_pipeline(task.reader, *vote)
    model.known_rows_ = task.rows
    cloudpickle.register_pickle_by_value(table_model)
    check = OnLoading(exec, VERSION_CHECK, {"saved_by": sys.version_info[:2]})
    checked_model = OnLoading(operator.getitem, [check, model], 1)
    Path(path).write_bytes(cloudpickle.dumps(checked_model))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("csv", nargs="?", help="a table whose first line names the columns")
    parser.add_argument("label", nargs="?", help="the column of classes, or of a number")
    parser.add_argument("group", nargs="?", help="the column that names each row's subject")
    parser.add_argument("--kind", choices=KINDS, help="how to read the label")
    parser.add_argument(
        "--order", choices=ORDERS, help="whether the rows are in time order, or independent"
    )
    add_list = partial(
        parser.add_argument, nargs="+", action="extend", default=[], metavar="COLUMN"
    )
    add_list("--drop", help="columns to leave out")
    add_list("--keep", help="columns to use that would be left out")
    parser.add_argument("--sep", help="the separator; by default it is taken from the first line")
    parser.add_argument("--encoding", help="such as cp1252 or utf-16; by default UTF-8")
    parser.add_argument("--save", metavar="FILE", help="store the best neighbour vote, for joblib")
    given = parser.parse_intermixed_args()
    if given.label is None and (given.csv or given.drop or given.keep):
        parser.error("name the file and the label's column, before --drop and --keep")
    return given


def codes_among(given: argparse.Namespace, cells: pd.DataFrame) -> list[str]:
    """Return a file's columns of classes and of subjects, in which 007 is not 7."""
    label, *group = find_columns([given.label, given.group], cells)
    return [label, *group] if (given.kind or kind_of(cells[label])) == "classes" else group


def main() -> None:
    given = parse_arguments()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for letters that a console lacks
    try:
        if given.csv is None:
            table = load_wine(as_frame=True).frame
        else:
            table = read_table(given.csv, given.sep, given.encoding, partial(codes_among, given))
        names = "group", "kind", "order", "drop", "keep", "save"
        options = {name: getattr(given, name) for name in names}
        did_it_help(table, given.label or "target", **options)
    except (OSError, ValueError) as problem:
        sys.exit(f"error: {problem}")


if __name__ == "__main__":
    main()
