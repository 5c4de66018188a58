"""A scikit-learn transformer around the `fit` functions. Copy it into your project.

Run as a script, it searches a pipeline with RBF features in front: the kernel variant
that the LDMLT paper proposes for classes that no linear map separates.
"""

from importlib import import_module
from importlib.util import find_spec
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, check_scalar, validate_data

FUNCTIONS = {
    "ldmlt": ("ldmlt", "fit"),
    "regression": ("ldmlt", "fit_regression"),
    "smml": ("smml", "fit"),
}


class MetricLearner(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Learn a metric with `method`, and map rows into its space.

    `method` is "ldmlt" or "smml" for classes, or "regression" for `ldmlt.fit_regression`.
    `strategy`, `max_iter`, `standardize`, `rank` and `gamma` (SMML) and `alpha` (LDMLT) go to
    that function unless they are None, and `options` holds any further keywords for it.

    The output has `n_components` columns, or as many as the input. With a `rank` it has at
    most that many, and none of zeros; LDMLT learns at full rank and is then cut.

    `fit` takes `groups`, and asks for them where scikit-learn's metadata routing is on.
    """

    __metadata_request__fit = {"groups": True}

    def __init__(
        self,
        method: str = "ldmlt",
        n_components: int | None = None,
        options: dict[str, Any] | None = None,
        random_state: Any = 0,
        *,
        strategy: str | None = None,
        max_iter: int | None = None,
        standardize: bool | None = None,
        rank: int | None = None,
        gamma: float | None = None,
        alpha: float | None = None,
    ) -> None:
        self.method = method
        self.n_components = n_components
        self.options = options
        self.random_state = random_state
        self.strategy = strategy
        self.max_iter = max_iter
        self.standardize = standardize
        self.rank = rank
        self.gamma = gamma
        self.alpha = alpha

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> "MetricLearner":
        if self.method not in FUNCTIONS:
            raise ValueError(f"method must be one of {list(FUNCTIONS)}; got {self.method!r}")
        module_name, function = FUNCTIONS[self.method]
        if __package__ and find_spec(f"{__package__}.{module_name}"):  # it was copied beside this
            module_name = f"{__package__}.{module_name}"
        module = import_module(module_name)  # only the one in use need be present
        label_sets = self.method == "ldmlt"
        rows, target = validate_data(self, X, y, ensure_min_samples=3, multi_output=label_sets)

        options = {"random_state": self.random_state, "groups": groups, **(self.options or {})}
        for name in ("strategy", "max_iter", "standardize", "rank", "gamma", "alpha"):
            if getattr(self, name) is not None:
                options[name] = getattr(self, name)
        rank = options.get("rank") if self.method == "smml" else options.pop("rank", None)
        for name, size in (("rank", rank), ("n_components", self.n_components)):
            if size is not None:
                check_scalar(size, name, Integral, min_val=1)
        rounds: list[int] = []
        callback = options.pop("callback", None)

        def count(progress: Any) -> object:
            rounds.append(progress.iteration)
            return callback and callback(progress)

        self.metric_ = getattr(module, function)(rows, target, callback=count, **options)
        self.n_iter_ = len(rounds)
        width = self.n_components or rows.shape[1]
        self.components_ = module.components(self.metric_, width, X=rows)
        if rank is not None:  # and so no rows of zeros, whatever n_components asks
            self.components_ = self.components_[self.components_.any(axis=1)][:rank]
        self._n_features_out = len(self.components_)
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
