"""A scikit-learn transformer around either `fit`. Copy the class into your project.

Run as a script, it searches a pipeline with RBF features in front: the kernel variant
that the LDMLT paper proposes for classes that no linear map separates.
"""

import importlib
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data


class MetricLearner(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Learn a metric with `method`, "ldmlt" or "smml", and map rows into its space.

    `options` holds further keywords for that module's `fit`. The output has
    `n_components` columns, or as many as the input.
    """

    def __init__(
        self,
        method: str = "ldmlt",
        n_components: int | None = None,
        options: dict[str, Any] | None = None,
        random_state: Any = 0,
    ) -> None:
        self.method = method
        self.n_components = n_components
        self.options = options
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike) -> "MetricLearner":
        if self.method not in ("ldmlt", "smml"):
            raise ValueError(f"method must be 'ldmlt' or 'smml'; got {self.method!r}")
        module = importlib.import_module(self.method)  # only the one in use need be present
        rows, labels = validate_data(self, X, y, ensure_min_samples=3)
        self.metric_ = module.fit(
            rows, labels, random_state=self.random_state, **self.options or {}
        )
        self._n_features_out = self.n_components or rows.shape[1]
        self.components_ = module.components(self.metric_, self._n_features_out, X=rows)
        return self

    def transform(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        return validate_data(self, X, reset=False) @ self.components_.T

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags


if __name__ == "__main__":
    from sklearn.datasets import make_circles
    from sklearn.kernel_approximation import Nystroem
    from sklearn.model_selection import GridSearchCV, cross_val_score
    from sklearn.neighbors import KNeighborsClassifier
    from sklearn.pipeline import make_pipeline

    X, y = make_circles(600, noise=0.1, factor=0.5, random_state=0)
    X = np.hstack([X, np.random.default_rng(0).normal(scale=0.7, size=(600, 4))])
    print(f"Euclidean: {cross_val_score(KNeighborsClassifier(), X, y).mean():.1%} right")

    features = Nystroem(gamma=0.05, n_components=60, random_state=0)
    pipeline = make_pipeline(features, MetricLearner(), KNeighborsClassifier())
    search = GridSearchCV(pipeline, {"metriclearner__method": ["ldmlt", "smml"]}, n_jobs=2)
    search.fit(X, y)
    print(f"Kernel and metric: {search.best_score_:.1%} right, with {search.best_params_}")
