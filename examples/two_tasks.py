"""The idea of LDMLT's figure 1: the same features need a different metric for each task.

Made-up portraits have six features. Three vary with the person, three with the mood.
"""

import matplotlib.pyplot as plt
import numpy as np

import ldmlt

rng = np.random.default_rng(0)
person, mood = rng.integers(3, size=(2, 300))
X = np.hstack([np.eye(3)[person], np.eye(3)[mood]]) + rng.normal(scale=0.25, size=(300, 6))
features = ["jaw", "nose", "eyes", "mouth", "brows", "cheeks"]

figure, rows = plt.subplots(2, 3, figsize=(10, 6), layout="constrained")
tasks = {"person": person, "mood": mood}
for (weights, *plots), (task, y) in zip(rows, tasks.items(), strict=True):
    M = ldmlt.fit(X, y, **ldmlt.PAPER)
    weights.bar(features, M.diagonal(), color="grey")
    weights.set_title(f"Diagonal of M, learned for {task}")
    points = X @ ldmlt.components(M, 2, X=X).T
    for panel, (name, colours) in zip(plots, tasks.items(), strict=True):
        panel.scatter(*points.T, c=colours, s=10)
        panel.set(title=f"Under it, coloured by {name}", xticks=[], yticks=[])
figure.savefig("two_tasks.png", dpi=100)
print("wrote two_tasks.png")
