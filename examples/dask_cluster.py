"""Stream a Dask array's blocks into one fit, then search a parameter on a cluster.

The cluster here is local. For a real one, write `Client(address)` with no other
argument, and install this project on the workers.
"""

import dask.array as da
import numpy as np
from dask.distributed import Client
from sklearn.neighbors import KNeighborsClassifier

import ldmlt


def score(M: np.ndarray, X: np.ndarray, y: np.ndarray) -> float:
    E, half = ldmlt.transform(X, M), len(y) // 2
    return KNeighborsClassifier().fit(E[:half], y[:half]).score(E[half:], y[half:])


def trial(alpha: float, train: tuple[np.ndarray, ...], held: tuple[np.ndarray, ...]) -> float:
    return score(ldmlt.fit(*train, alpha=alpha, n_jobs=1), *held)  # Dask shares out the cores


def main() -> None:
    with Client(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as client:
        X = da.random.default_rng(0).normal(size=(100_000, 20), chunks=(5000, 20))
        y = (X[:, 0] * X[:, 1] > 0).astype(int)  # two columns of twenty matter
        held = da.compute(X.blocks[0], y.blocks[0])
        print(f"Euclidean: {score(np.eye(20), *held):.1%} right")

        # The workers make the blocks; this process holds one at a time.
        blocks = (da.compute(X.blocks[i], y.blocks[i]) for i in range(1, X.numblocks[0]))
        print(f"fit_stream: {score(ldmlt.fit_stream(blocks), *held):.1%} right")

        alphas = [0.05, 0.2, 0.5]
        train, test = client.scatter([da.compute(X.blocks[1], y.blocks[1]), held])
        trials = [client.submit(trial, alpha, train, test) for alpha in alphas]
        for alpha, result in zip(alphas, client.gather(trials), strict=True):
            print(f"fit with alpha={alpha}: {result:.1%} right")


if __name__ == "__main__":
    main()
