"""Measure ldmlt and smml. Tables go to stdout as Markdown, progress to stderr.

With no command: error and time beside Euclidean and NCA, on scikit-learn's sets and a made-up one.
"""

import argparse
import warnings
from pathlib import Path

from benchmarks import (
    accuracy,
    big,
    convex,
    judgements,
    matching,
    messy,
    papers,
    peers,
    search,
    speed,
    wide,
)
from benchmarks.data import Catalog
from benchmarks.measure import Settings

COMMANDS = {
    "peers": peers.run,
    "big": big.run,
    "messy": messy.run,
    "matching": matching.run,
    "judgements": judgements.run,
    "search": search.run,
    "accuracy": accuracy.run,
    "speed": speed.run,
    "convex": convex.run,
    "wide": wide.run,
    "papers": papers.run,
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(f"{name:12}{run.__doc__}" for name, run in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("command", nargs="?", choices=COMMANDS)
    add("--data", type=Path, metavar="DIR", help="add the NAME.npz sets below DIR")
    add("--download", action="store_true", help="fetch the public sets that DIR lacks from OpenML")
    add("--sets", metavar="A,B", help="use only these sets")
    add("--cap", type=float, default=120, help="seconds allowed for one fit (default: 120)")
    add("--metric-learn", metavar="PYTHON", help="an interpreter that has metric-learn")
    add("--plot", type=Path, metavar="FILE", help="draw peers, big, messy or judgements")
    args = parser.parse_args(argv)
    if args.cap <= 0:
        parser.error(f"--cap must be above 0; got {args.cap}")
    try:
        catalog = Catalog(args.data, args.download, args.sets and args.sets.split(","))
    except ValueError as error:
        parser.error(str(error))
    shown_by_the_tables = "learning did not help|even after|the steps on different samples"
    warnings.filterwarnings("ignore", shown_by_the_tables)
    run = COMMANDS.get(args.command, peers.quick)
    run(catalog, Settings(args.cap, args.metric_learn, args.plot))


if __name__ == "__main__":
    main()
