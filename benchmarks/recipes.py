"""What the manual's advice on embeddings, and on which pairs to ask about, is worth."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.stats import ortho_group
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize, scale

import ldmlt
import smml
from benchmarks.compare import NOTHING, three_folds
from benchmarks.data import Catalog, Fold
from benchmarks.measure import error, missed_precision, progress, table, unlearned

GENTLE = 0.3  # the strength that the manual advises for classes that were not learned from
QUESTIONS = 300
NEAREST = 3  # rows that each row is asked about with
ASKED_SETS = ("letter", "texture", "vowel", "pendigits", "segment")


def searches(catalog: Catalog) -> Iterator[tuple[str, Fold, float | None]]:
    """Yield each search's name and rows, and the strength that the manual advises for it."""
    for data in catalog.each(["glyphs"]):
        assert data.group is not None
        is_known = data.group % 2 == 0
        yield "glyphs, unseen alphabets", data.fold(is_known, ~is_known), GENTLE
    for data in catalog.each(["banking77"]):
        yield "banking77, known classes", data.raw_folds()[0], None


def embeddings(catalog: Catalog) -> Iterator[list[Any]]:
    for name, raw, strength in searches(catalog):
        progress(f"unit length and signs: {name}")
        fold = raw.mapped(normalize)
        M = ldmlt.fit(fold.X, fold.y, strategy="ranking", strength=strength)
        E = ldmlt.transform(fold.X_test - fold.X.mean(axis=0), M)
        rotation = ortho_group.rvs(E.shape[1], random_state=0)
        forms = fold.X_test, E, normalize(E), np.sign(E), np.sign(E @ rotation)
        yield [name, *(missed_precision(fold._replace(X_test=rows)) for rows in forms)]


def questions(fold: Fold, rng: np.random.Generator) -> list[np.ndarray]:
    """Return pairs at random, and as many of a row and one of its nearest."""
    rows = rng.permutation(len(fold.y))
    at_random = rows[: 2 * QUESTIONS].reshape(-1, 2)
    anchors = rows[: QUESTIONS // NEAREST]
    nearest = NearestNeighbors(n_neighbors=NEAREST).fit(scale(fold.X)).kneighbors()[1]
    return [at_random, np.column_stack([anchors.repeat(NEAREST), nearest[anchors].ravel()])]


def asked(catalog: Catalog) -> Iterator[list[Any]]:
    for data in catalog.each(ASKED_SETS):
        progress(f"which pairs to ask about: {data.name}")
        folds = three_folds(data)
        found: list[list[float]] = []
        for seed, fold in enumerate(folds):
            found.append([])
            for pairs in questions(fold, np.random.default_rng(seed)):
                is_match = np.equal(*fold.y[pairs.T])
                found[-1] += [is_match.sum(), error(fold, smml.fit_pairs(fold.X, pairs, is_match))]
        yield [data.name, unlearned(folds, error), *np.mean(found, axis=0)]


def run(catalog: Catalog) -> None:
    head = ["", "Cosine", "Transformed", "Of unit length", "Signs", "Signs after a rotation"]
    table("Stored embeddings: 100 less the mean average precision", head, embeddings(catalog))
    head = ["", NOTHING, "At random: matches", "Error", "Nearest: matches", "Error"]
    table(f"Asking about {QUESTIONS} pairs: 5-NN error in %", head, asked(catalog))
