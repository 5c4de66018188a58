"""Draw held-out wines in two dimensions, before and after learning a metric."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_wine
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier

import ldmlt

X, y = load_wine(return_X_y=True)
X, X_test, y, y_test = train_test_split(X, y, test_size=0.5, stratify=y, random_state=0)

figure, panels = plt.subplots(1, 2, figsize=(8, 3.3), layout="constrained")
metrics = {"Euclidean": np.eye(13), "ldmlt.fit": ldmlt.fit(X, y)}
for panel, (name, M) in zip(panels, metrics.items(), strict=True):
    neighbours = KNeighborsClassifier().fit(ldmlt.transform(X, M), y)
    score = neighbours.score(ldmlt.transform(X_test, M), y_test)
    points = X_test @ ldmlt.components(M, 2, X=X).T
    for c, marker in enumerate("o^s"):
        panel.scatter(*points[y_test == c].T, s=18, marker=marker)
    panel.set(title=f"{name}: {score:.0%} right", xticks=[], yticks=[])
figure.savefig("before_after.png", dpi=100)
print("wrote before_after.png")
