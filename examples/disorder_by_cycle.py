"""The idea of LDMLT's figure 3: the distance matrix and the disorder, cycle by cycle.

The wines are sorted by class, so a good metric makes the diagonal blocks the darkest.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.spatial.distance import cdist
from sklearn.datasets import load_wine

import ldmlt

X, y = load_wine(return_X_y=True)
metrics = [np.diag(1 / X.var(axis=0))]  # where PAPER starts
ldmlt.fit(X, y, **ldmlt.PAPER, callback=lambda progress: metrics.append(progress.metric))

figure, (top, bottom) = plt.subplots(2, 4, figsize=(11, 5), sharey="row", layout="constrained")
for cycle, matrix, bars in zip((0, 1, 3, 10), top, bottom, strict=True):
    E, theta = ldmlt.transform(X, metrics[cycle]), ldmlt.disorder(X, y, metrics[cycle])
    matrix.imshow(cdist(E, E), cmap="gray")
    matrix.set_title(f"Cycle {cycle}")
    bars.bar(range(len(y)), theta, width=1, color=[f"C{c}" for c in y])
    bars.set(title=f"Total disorder {theta.sum():,}", xlabel="row")
bottom[0].set_ylabel("disorder")
figure.savefig("disorder_by_cycle.png", dpi=100)
print("wrote disorder_by_cycle.png")
