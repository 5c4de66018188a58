"""Duplicate records and queries, on entities that were not learned from, beside cosine."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import average_precision_score
from sklearn.metrics.pairwise import cosine_distances
from threadpoolctl import threadpool_limits

import ldmlt
from benchmarks.data import RECORDS, Catalog, blobs, lines_of
from benchmarks.judgements import OURS
from benchmarks.measure import Settings, progress, table, timed

MOST_NAMES = 8000  # of cities
DRAWS = 4
NEGATIVES = 3  # wrong documents for each query
MOST_QUERIES = 500  # to learn from; the others are tested
JOBS = ((100, "batch"), (500, "batch"), (200, "mined"), (500, "random"))

Arrays = dict[str, np.ndarray]


# ---- Records


def records_in(file: Arrays) -> tuple[Any, np.ndarray]:
    """Return sparse TF-IDF rows of letter pairs and triples, and each row's entity."""
    if "text" in file:
        letters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 3))
        return letters.fit_transform(lines_of(file["text"])[:MOST_NAMES]), file["y"][:MOST_NAMES]
    X = sparse.csr_array((file["data"].astype(float), file["indices"], file["indptr"]))
    return X, file["y"]


def record_losses(D: np.ndarray, entities: np.ndarray) -> list[float]:
    """Return 100 less the average precision over all pairs, and the wrong nearest records in %."""
    is_pair = np.tri(len(D), k=-1, dtype=bool)
    is_match = entities[:, None] == entities
    precision = average_precision_score(is_match[is_pair], -D[is_pair])
    nearest = (D + np.diag(np.full(len(D), np.inf))).argmin(axis=1)
    has_a_match = is_match.sum(axis=1) > 1
    return [100 - 100 * precision, 100 * np.mean((entities[nearest] != entities)[has_a_match])]


def records(catalog: Catalog) -> Iterator[list[Any]]:
    for name, file in catalog.arrays(RECORDS):
        progress(f"{name}: records")
        X, entities = records_in(file)
        found = []
        for seed in range(DRAWS):
            is_new = np.random.default_rng(seed).integers(2, size=entities.max() + 1)[entities] > 0
            fit = partial(ldmlt.fit_compressed, X[~is_new], entities[~is_new], random_state=seed)
            metric, seconds = timed(fit)
            new = X[is_new]
            cosine = record_losses(cosine_distances(new), entities[is_new])
            learned = record_losses(ldmlt.distances(new, new, metric), entities[is_new])
            found.append([*cosine, *learned, seconds])
        yield [name, *np.mean(found, axis=0)]


# ---- Queries


def query_losses(file: Arrays, count: int, negatives: str, seed: int) -> list[float]:
    """Learn from `count` queries; return how many new ones get a wrong first document, in %.

    The wrong documents are the nearest among the other queries' own ("batch"), the nearest of all
    ("mined"), or any ("random").
    """
    rng = np.random.default_rng(seed)
    X, entities = file["embedded"].astype(float), file["y"]
    documents = np.flatnonzero(file["is_document"])
    has_a_document = np.isin(entities, entities[documents]) & ~file["is_document"]
    queries = rng.permutation(np.flatnonzero(has_a_document))
    known, new = queries[:count], queries[MOST_QUERIES:]

    is_right = entities[known, None] == entities[documents]
    D = cosine_distances(X[known], X[documents])
    if negatives == "random":
        D = rng.random(D.shape)
    if negatives == "batch":
        D[:, ~is_right.any(axis=0)] = np.inf
    D[is_right] = np.inf
    pairs = np.column_stack([known, documents[is_right.argmax(axis=1)]])
    wrong = documents[D.argsort(axis=1)[:, :NEGATIVES]]
    triplets = np.column_stack([np.repeat(pairs, NEGATIVES, axis=0), wrong.ravel()])

    found = [cosine_distances(X[new], X[documents])]
    found += [ldmlt.distances(X[new], X[documents], fit(X, triplets)) for fit in OURS.values()]
    return [100 * np.mean(entities[documents[D.argmin(axis=1)]] != entities[new]) for D in found]


def queries(catalog: Catalog) -> Iterator[list[Any]]:
    for name, file in catalog.arrays(["products"]):
        for count, negatives in JOBS:
            progress(f"{name}: {count} queries, {negatives}")
            losses = [query_losses(file, count, negatives, seed) for seed in range(DRAWS)]
            yield [count, negatives, *np.mean(losses, axis=0)]


def run(catalog: Catalog, settings: Settings) -> None:
    """duplicate records, and queries against documents, beside cosine"""
    ldmlt.fit(*blobs(100, 5))  # compiles off the clock
    with threadpool_limits(1):
        head = ["", "Cosine: pairs", "nearest", "fit_compressed: pairs", "nearest", "Seconds"]
        table("Records: losses in %", head, records(catalog))
        head = ["Queries", "Wrong documents", "Cosine", *OURS]
        table("Queries with a wrong first document, in %", head, queries(catalog))
