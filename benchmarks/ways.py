"""The ways in which people make judgements. Each returns the rows, and triplets on them."""

from collections.abc import Callable

import numpy as np
from sklearn.metrics.pairwise import euclidean_distances

import ldmlt
from benchmarks.data import Fold

TRIPLETS = 3000
FEW = 40
LOOK_ALIKES = 5  # a mined dissimilar row is one of so many that are nearest to the anchor
BATCH_ROWS = 4  # of each class, on average
SHOWN = 10  # rows that a search shows
SITES = 10
OFFSET = 3  # of the second source, in standard deviations of a column

Judged = tuple[Fold, np.ndarray]


def random_triplets(fold: Fold, count: int = TRIPLETS) -> np.ndarray:
    return ldmlt.select_triplets(fold.X, fold.y, strategy="random", n_triplets=count)


class Candidates:
    """Random anchors, each with a row of marks for its classmates and one for the other rows."""

    def __init__(self, fold: Fold) -> None:
        self.rng = np.random.default_rng(0)
        self.anchors = self.rng.integers(len(fold.y), size=TRIPLETS)
        Z = fold.prepared(None).X
        self.distances = euclidean_distances(Z[self.anchors], Z)
        self.distances[np.arange(TRIPLETS), self.anchors] = np.nan
        self.strangers = fold.y[self.anchors, None] != fold.y
        self.classmates = ~self.strangers & ~np.isnan(self.distances)

    def nearest(self, marks: np.ndarray, count: int, sign: int = 1) -> np.ndarray:
        """Keep each anchor's marks on its nearest rows by z-scores; a sign of -1, its farthest."""
        order = np.argsort(np.where(marks, sign * self.distances, np.inf))
        return marks & (order.argsort() < count)

    def triplets(self, similar: np.ndarray, dissimilar: np.ndarray) -> np.ndarray:
        """Draw one marked row of each kind for the anchors that have both."""
        lots = self.rng.uniform(1, 2, similar.shape)
        drawn = [np.argmax(lots * marks, axis=1) for marks in (similar, dissimilar)]
        has_both = similar.any(axis=1) & dissimilar.any(axis=1)
        return np.column_stack([self.anchors, *drawn])[has_both]


def fifth_wrong(fold: Fold) -> Judged:
    triplets = random_triplets(fold)
    triplets[::5, 1:] = triplets[::5, :0:-1]
    return fold, triplets


def mined(fold: Fold) -> Judged:
    rows = Candidates(fold)
    return fold, rows.triplets(rows.classmates, rows.nearest(rows.strangers, LOOK_ALIKES))


def batch_hard(fold: Fold) -> Judged:
    rows = Candidates(fold)
    share = BATCH_ROWS * len(np.unique(fold.y)) / len(fold.y)
    batch = rows.rng.random(rows.distances.shape) < share
    farthest = rows.nearest(rows.classmates & batch, 1, sign=-1)
    return fold, rows.triplets(farthest, rows.nearest(rows.strangers & batch, 1))


def corrections(fold: Fold) -> Judged:
    """Keep only the random triplets that z-scores get wrong."""
    triplets = random_triplets(fold, 10 * TRIPLETS)
    anchor, similar, dissimilar = fold.prepared(None).X[triplets.T]
    is_wrong = np.sum((anchor - similar) ** 2 - (anchor - dissimilar) ** 2, axis=1) > 0
    return fold, triplets[is_wrong][:TRIPLETS]


def clicks(fold: Fold) -> Judged:
    rows = Candidates(fold)
    shown = rows.nearest(rows.classmates | rows.strangers, SHOWN)
    return fold, rows.triplets(rows.classmates & shown, rows.strangers & shown)


def one_site(fold: Fold) -> Judged:
    """Add two columns that describe a row's site, and take each triplet from a single site."""
    rows = Candidates(fold)
    places = rows.rng.normal(size=(SITES, 2))
    site = np.arange(len(fold.y)) % SITES
    is_local = site[rows.anchors, None] == site
    wider = fold.mapped(lambda X: np.hstack([X, places[np.arange(len(X)) % SITES]]))
    return wider, rows.triplets(rows.classmates & is_local, rows.strangers & is_local)


def two_sources(fold: Fold) -> Judged:
    """Shift every other row, and take the similar row from the other source."""
    rows = Candidates(fold)
    offset = OFFSET * fold.X.std(axis=0) * rows.rng.normal(size=fold.X.shape[1])
    source = np.arange(len(fold.y)) % 2
    is_across = source[rows.anchors, None] != source
    shifted = fold.mapped(lambda X: X + np.outer(np.arange(len(X)) % 2, offset))
    return shifted, rows.triplets(rows.classmates & is_across, rows.strangers)


WAYS: dict[str, Callable[[Fold], Judged]] = {
    "At random": lambda fold: (fold, random_triplets(fold)),
    "Only forty": lambda fold: (fold, random_triplets(fold, FEW)),
    "A fifth wrong": fifth_wrong,
    "Mined negatives": mined,
    "Batch-hard": batch_hard,
    "The paper's boundary": lambda fold: (fold, ldmlt.select_triplets(fold.X, fold.y)),
    "Corrections": corrections,
    "Clicks": clicks,
    "Within one site": one_site,
    "Across two sources": two_sources,
    "Kinds swapped": lambda fold: (fold, random_triplets(fold)[:, [0, 2, 1]]),
}
