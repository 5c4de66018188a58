"""SMML's eigenvalues under each regulariser, on the same pairs.

Trace sets many to zero, LogDet none, and Frobenius holds the largest down.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_wine
from sklearn.preprocessing import scale

import smml

X, y = load_wine(return_X_y=True)
X = scale(X) / np.sqrt(2 * 13)  # the mean squared distance is now 1
i, j = np.random.default_rng(0).integers(len(y), size=(2, 900))

figure, panel = plt.subplots(figsize=(6, 4), layout="constrained")
for name, marker in (("frobenius", "o"), ("logdet", "s"), ("trace", "^")):
    U, w = smml.solve(X[i] - X[j], y[i] == y[j], (0.5, 1.5), gamma=0.3, regularizer=name)
    panel.plot(range(1, 14), w, marker=marker, label=f"{name}: rank {np.count_nonzero(w)}")
panel.axhline(1, color="grey", linewidth=0.8, label="the start, w = 1")
panel.set(xlabel="direction", ylabel="eigenvalue w")
panel.legend()
figure.savefig("eigenvalues.png", dpi=100)
print("wrote eigenvalues.png")
