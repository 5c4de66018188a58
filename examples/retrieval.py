"""Search for similar digits: learn, transform, index, query."""

import numpy as np
from scipy.spatial import KDTree
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import ldmlt

X, y = load_digits(return_X_y=True)
X, queries, y, wanted = train_test_split(X, y, test_size=300, random_state=0)

metric = ldmlt.fit_compressed(X, y, rank=20, standardize=False)  # pixels share one unit
index = KDTree(ldmlt.transform(X, metric, reduced=True))  # 20 numbers an image
found = index.query(ldmlt.transform(queries, metric, reduced=True), k=50)[1]

plain = KDTree(X).query(queries, k=50)[1]
print(f"Precision at 50, on 64 pixels: {np.mean(y[plain] == wanted[:, None]):.1%}")
print(f"Precision at 50, on 20 learned numbers: {np.mean(y[found] == wanted[:, None]):.1%}")
