"""Sparse TF-IDF rows: the compressed form beside cosine similarity and LDA."""

import numpy as np
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics.pairwise import cosine_distances, euclidean_distances
from sklearn.neighbors import KNeighborsClassifier

import ldmlt
from benchmarks.data import Catalog
from benchmarks.measure import progress, table
from benchmarks.methods import lda


def run(catalog: Catalog) -> None:
    for data in catalog.each(["banking77"]):
        if data.text is None:
            continue
        progress("text")
        train, test = data.split == 0, data.split == 1
        words = TfidfVectorizer(sublinear_tf=True)
        A, B = words.fit_transform(data.text[train]), words.transform(data.text[test])
        found = {"No learning: cosine": cosine_distances(B, A)}
        for rank in (30, 300):
            metric = ldmlt.fit_compressed(A, data.y[train], rank=rank)
            short = [ldmlt.transform(rows, metric, reduced=True) for rows in (B, A)]
            found[f"fit_compressed, rank {rank}, distances"] = ldmlt.distances(B, A, metric)
            found[f"fit_compressed, rank {rank}, reduced=True"] = euclidean_distances(*short)
        basis = TruncatedSVD(300, random_state=0).fit(A).components_.T
        basis = basis @ lda(A @ basis, data.y[train], 0).T
        found["300 SVD components, then shrinkage LDA"] = euclidean_distances(B @ basis, A @ basis)
        voter = KNeighborsClassifier(metric="precomputed")
        voter.fit(np.zeros((A.shape[0],) * 2, np.float32), data.y[train])
        rows = [[name, 100 * (1 - voter.score(D, data.y[test]))] for name, D in found.items()]
        table("Text as TF-IDF", ["", "5-NN error in %"], rows)
