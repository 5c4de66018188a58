"""Find data sets, and split them by the protocol of docs/benchmarks.md."""

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn import datasets
from sklearn.decomposition import PCA
from sklearn.model_selection import StratifiedKFold, train_test_split
from sklearn.preprocessing import StandardScaler

SMALL = ("iris", "wdbc", "seeds", "wine", "ionosphere", "sonar", "heart")
LARGE = ("mfeat", "semeion", "usps", "isolet", "letter", "pendigits", "satimage")
UNTUNED = ("digits", "shuttle", "caltech10_surf")
SPOILED = ("wine", "wdbc", "digits")
TABLES = (
    *("australian", "pima", "bands", "vehicle", "vowel", "libras", "spambase", "phoneme"),
    *("texture", "german", "splice", "chess", "tictactoe", "contraceptive", "segment"),
    *("magic", "monk2", "glass", "waveform", "churn", "credit"),
)
WIDE = ("orl", "yale", "colon", "madelon")
REGRESSION = ("housing", "kin8nm", "cpuact", "abalone", "puma32h", "pol", "diabetes")
GROUPED = ("mice", "frogs", "musk1")
MULTILABEL = ("emotions", "scene")
BIG = ("flights", "counties", "stops", "wages", "movies", "fashion", "cities")
RECORDS = ("products", "firms", "cities")

SHIPPED: dict[str, Callable[[], tuple[np.ndarray, np.ndarray]]] = {
    "iris": partial(datasets.load_iris, return_X_y=True),
    "wine": partial(datasets.load_wine, return_X_y=True),
    "wdbc": partial(datasets.load_breast_cancer, return_X_y=True),
    "digits": partial(datasets.load_digits, return_X_y=True),
    "diabetes": partial(datasets.load_diabetes, return_X_y=True),
    "made_up": partial(  # large enough for the times to differ
        datasets.make_classification, 4000, 50, n_informative=10, n_classes=5, random_state=0
    ),
}
OPENML = {  # several ids are views of the same rows, joined side by side
    "seeds": [1499],
    "ionosphere": [59],
    "sonar": [40],
    "heart": [53],
    "mfeat": [14, 12, 16, 40979, 22, 18],
    "semeion": [1501],
    "usps": [41082],
    "isolet": [300],
    "letter": [6],
    "pendigits": [32],
    "satimage": [182],  # 6,430 rows, five fewer than at UCI
    "shuttle": [40685],
}


class Fold(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray

    def mapped(self, function: Callable[[np.ndarray], np.ndarray]) -> "Fold":
        return Fold(function(self.X), self.y, function(self.X_test), self.y_test)

    def prepared(self, most: int | None = 100) -> "Fold":
        """Z-score on the training rows, then keep at most `most` principal components."""
        fold = self.mapped(StandardScaler().fit(self.X).transform)
        if most and min(fold.X.shape) > most:
            fold = fold.mapped(PCA(most, svd_solver="full").fit(fold.X).transform)
        return fold


class Dataset(NamedTuple):
    name: str
    X: np.ndarray
    y: np.ndarray
    split: np.ndarray | None = None
    group: np.ndarray | None = None
    text: np.ndarray | None = None
    rows: np.ndarray | None = None  # of another set, whose items these are

    @property
    def small(self) -> bool:
        return len(self.y) < 1000 and self.split is None

    def fold(self, train: np.ndarray, test: np.ndarray) -> Fold:
        return Fold(self.X[train], self.y[train], self.X[test], self.y[test])

    def raw_folds(self) -> list[Fold]:
        """Five runs of five folds if the set is small; else its own split, or 70 to 30."""
        if self.small:
            runs = (StratifiedKFold(5, shuffle=True, random_state=run) for run in range(5))
            return [self.fold(*rows) for run in runs for rows in run.split(self.X, self.y)]
        if self.split is not None:
            return [self.fold(self.split == 0, self.split == 1)]
        return [self.random_fold(0)]

    def random_fold(self, seed: int) -> Fold:
        rows, y = np.arange(len(self.y)), self.y
        return self.fold(*train_test_split(rows, train_size=0.7, stratify=y, random_state=seed))

    def folds(self) -> list[Fold]:
        return [fold.prepared(None if self.small else 100) for fold in self.raw_folds()]


class Catalog:
    """The sets on hand: a folder's, else scikit-learn's, else OpenML's if asked for."""

    def __init__(self, folder: Path | None, download: bool, only: list[str] | None) -> None:
        self.files = {path.stem: path for path in sorted(folder.rglob("*.npz"))} if folder else {}
        if folder and not self.files and not (download and folder.is_dir()):
            raise ValueError(f"--data must be a folder of .npz files; {folder} has none")
        known = list(dict.fromkeys([*SHIPPED, *self.files, *(OPENML if download else ())]))
        if unknown := set(only or ()) - set(known):
            raise ValueError(f"no such sets: {sorted(unknown)}; on hand are {known}")
        self.names = only or known

    def each(self, names: Iterable[str]) -> Iterator[Dataset]:
        """Yield those of the named sets that can be had, and say which cannot."""
        for name in names:
            if name not in self.names:
                print(f"skipping {name}: see --data, --download and --sets", file=sys.stderr)
            elif name in self.files:
                with np.load(self.files[name]) as file:
                    y = file["y"] if name in REGRESSION + MULTILABEL else numbered(file["y"])
                    extras = map(file.get, ("split", "group", "text", "rows"))
                    yield Dataset(name, file["X"].astype(float), y, *extras)
            elif name in SHIPPED:
                yield Dataset(name, *SHIPPED[name]())
            elif fetched := fetch(name):
                yield fetched

    def arrays(self, names: Iterable[str]) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
        """Do the same for sets that only a folder has, and yield each file's arrays as they are."""
        for name in names:
            if name in self.names and name in self.files:
                with np.load(self.files[name]) as file:
                    yield name, dict(file)
            else:
                print(f"skipping {name}: see --data and --sets", file=sys.stderr)


def lines_of(text: np.ndarray) -> list[str]:
    """Read an array of UTF-8 bytes."""
    return text.tobytes().decode().split("\n")


def blobs(n: int, d: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Make ten overlapping classes."""
    rng = np.random.default_rng([seed, 1])
    X, y = rng.standard_normal((n, d)), rng.integers(10, size=n)
    X[:, :5] += 1.5 * np.random.default_rng(0).standard_normal((10, 5))[y]
    return X, y


def numbered(labels: np.ndarray) -> np.ndarray:
    return np.unique(labels, return_inverse=True)[1]


def fetch(name: str) -> Dataset | None:
    """Get a set from OpenML, through scikit-learn's cache."""
    cache = Path(datasets.get_data_home(), "openml")
    before = set(cache.rglob("*.gz"))
    try:
        views = [datasets.fetch_openml(data_id=key, as_frame=False) for key in OPENML[name]]
    except (OSError, ValueError, EOFError, HTTPException) as error:
        for partial_file in set(cache.rglob("*.gz")) - before:
            partial_file.unlink()
        print(f"skipping {name}: the download failed or was cut short: {error!r}", file=sys.stderr)
        return None
    y = numbered(views[0].target)
    if not all(np.array_equal(numbered(view.target), y) for view in views):
        print(f"skipping {name}: its views do not share their labels", file=sys.stderr)
        return None
    return Dataset(name, np.hstack([view.data for view in views]).astype(float), y)
