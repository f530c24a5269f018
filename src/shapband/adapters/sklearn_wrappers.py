"""scikit-learn's models that are made of other models: calibration, transformed targets, votes, bags and stacks."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from shapband.adapters.composites import read
from shapband.adapters.links import Affine, Chain, Link, normalize, side_by_side, sigmoid, softmax
from shapband.adapters.structure import Composite, Linear, is_sparse, plain
from shapband.support.arrays import Floats, Ints
from shapband.support.checks import is_a

_AFFINE_SCALERS = "StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler"
_LEAST_CHANCE = 1e-12
"""What temperature scaling adds to a probability before it takes the logarithm."""


def read_wrapper(model: Any, scale: str) -> Composite | None:
    """None for any other model, and for a wrapper with a member that cannot be read."""
    if is_a(model, "sklearn.frozen", "FrozenEstimator"):
        return read(model.estimator, scale)
    if is_a(model, "sklearn.feature_selection", "RFE"):
        inner = read(model.estimator_, scale)
        return inner and inner.after([model])
    if is_a(model, "sklearn.model_selection", "FixedThresholdClassifier", "TunedThresholdClassifierCV"):
        return read(getattr(model, "estimator_", model.estimator), scale)
    if is_a(model, "sklearn.calibration", "CalibratedClassifierCV"):
        return _mean([_calibrated(fold) for fold in model.calibrated_classifiers_])
    if is_a(model, "sklearn.compose", "TransformedTargetRegressor"):
        inner = read(model.regressor_, "prediction")
        return inner and inner.then(_inverse_transform(model.transformer_))
    if is_a(model, "sklearn.ensemble", "VotingRegressor", "VotingClassifier"):
        return _mean([read(member, "prediction") for member in model.estimators_], model._weights_not_none)
    if is_a(model, "sklearn.ensemble", "BaggingRegressor", "BaggingClassifier"):
        return _bag(model, scale)
    if is_a(model, "sklearn.ensemble", "StackingRegressor", "StackingClassifier"):
        return _stack(model, scale)
    if is_a(model, "sklearn.multioutput", "MultiOutputRegressor"):
        return Composite.join([read(member, "prediction") for member in model.estimators_])
    if is_a(model, "sklearn.multioutput", "MultiOutputClassifier"):
        return _each_yes(model.estimators_, scale)
    if is_a(model, "sklearn.multiclass", "OneVsRestClassifier"):
        if len(model.estimators_) == 1:
            return read(model.estimators_[0], scale)
        joined = _each_yes(model.estimators_, scale)
        return joined if scale == "margin" or model.multilabel_ else joined and joined.then(normalize)
    return None


def _mean(members: list[Composite | None], weights: Any = None) -> Composite | None:
    joined = Composite.join(members)
    if joined is None:
        return None
    shares = np.ones(len(members)) if weights is None else np.array(weights, float)
    each = np.eye(joined.n_outputs // len(members))
    return joined.then(Affine.of(np.kron(shares[:, None] / shares.sum(), each)))


def _each_yes(members: list[Any], scale: str) -> Composite | None:
    joined = Composite.join([read(member, scale) for member in members])
    return joined.select(slice(1, None, 2)) if joined and joined.n_outputs == 2 * len(members) else None


def _scores(classifier: Any, method: str) -> Composite | None:
    """What a classifier hands to a calibrator or a stack: of two classes, only the second."""
    scores = read(classifier, "margin" if method == "decision_function" else "prediction")
    return scores and scores.select([1]) if len(classifier.classes_) == 2 else scores


# Calibration


def _calibrated(fold: Any) -> Composite | None:
    import sklearn

    # From version 1.10, calibration prefers probabilities to margins, and fits a sigmoid to their log-odds.
    uses_log_odds = tuple(map(int, sklearn.__version__.split(".")[:2])) >= (1, 10)
    uses_log_odds &= hasattr(fold.estimator, "predict_proba")
    has_margin = hasattr(fold.estimator, "decision_function") and not uses_log_odds
    if fold.method == "temperature":
        scores, beta = read(fold.estimator, "margin" if has_margin else "prediction"), float(fold.calibrators[0].beta_)
        return scores and scores.then(partial(softmax if has_margin else _temper, steepness=beta))
    scores = _scores(fold.estimator, "decision_function" if has_margin else "predict_proba")
    if scores is None:
        return None
    if fold.method == "sigmoid":
        slopes, offset = np.array([(-curve.a_, -curve.b_) for curve in fold.calibrators], float).T
        scores = scores.then(_log_odds) if uses_log_odds else scores
        chances = scores.then(Affine(np.diag(slopes), offset)).then(sigmoid)
    else:
        from shapband.adapters.curves import Curve

        curves: list[Link] = [Curve(one.X_thresholds_, one.y_thresholds_) for one in fold.calibrators]
        chances = scores.then(side_by_side(curves, [1] * len(curves)))
    if len(fold.classes) == 2:
        return chances.then(Affine(np.array([[-1.0, 1.0]]), np.array([1.0, 0.0])))
    return chances.then(Chain(_placing(fold.estimator.classes_, fold.classes), normalize))


def _log_odds(chances: Floats) -> Floats:
    chances = np.clip(chances, np.finfo(float).eps, 1 - np.finfo(float).eps)
    return np.log(chances / (1 - chances))


def _temper(chances: Floats, steepness: float) -> Floats:
    return softmax(np.log(np.maximum(chances, 0) + _LEAST_CHANCE), steepness)


def _placing(some: Any, classes: Any) -> Affine:
    """From the classes that a member saw to all of them."""
    return Affine.of(np.asarray(some)[:, None] == np.asarray(classes))


# Transformed targets


def _inverse_transform(transformer: Any) -> Link:
    if is_a(transformer, "sklearn.preprocessing", *_AFFINE_SCALERS):
        n = transformer.n_features_in_
        images = transformer.inverse_transform(np.eye(n + 1, n))
        return Affine(images[:n] - images[n], images[n])
    if is_a(transformer, "sklearn.preprocessing", "FunctionTransformer") and transformer.inverse_func is None:
        return Affine.of(np.eye(transformer.n_features_in_))
    return partial(_call_inverse, transformer)


def _call_inverse(transformer: Any, margins: Floats) -> Floats:
    """The transformer gets a copy, since it may write over its input."""
    return np.asarray(transformer.inverse_transform(margins.copy("K")), float).reshape(len(margins), -1)


# Bags and stacks


@dataclass(frozen=True)
class _Columns:
    """The step by which a bag hands a member its own choice of columns, as an array."""

    chosen: Ints

    @property
    def column_sources_(self) -> list[list[int]]:
        return self.chosen[:, None].tolist()

    def transform(self, rows: Any) -> Any:
        rows = plain(rows)
        return (rows if is_sparse(rows) else np.asarray(rows))[:, self.chosen]


def _bag(model: Any, scale: str) -> Composite | None:
    classes, members = getattr(model, "classes_", None), []
    if classes is not None and scale == "prediction" and not hasattr(model.estimators_[0], "predict_proba"):
        return None  # It counts its members' votes.
    for estimator, columns in zip(model.estimators_, model.estimators_features_, strict=True):
        member = read(estimator, "prediction" if classes is None else scale)
        if member is None:
            return None
        if classes is not None:
            member = member.then(_placing(estimator.classes_, np.arange(len(classes))))
        members.append(member.after([_Columns(columns)]))
    return _mean([*members])


def _stack(model: Any, scale: str) -> Composite | None:
    """Under a linear model, the members' outputs are terms of its margin, and so are any columns passed through."""
    final = read(model.final_estimator_, scale)
    if (
        final is None
        or len(final.parts) > 1
        or final.parts[0].steps
        or not isinstance(top := final.parts[0].model, Linear)
    ):
        return None
    members = []
    for member, method in zip(model.estimators_, [m for m in model.stack_method_ if m != "drop"], strict=True):
        if not hasattr(member, "classes_"):
            members.append(read(member, "prediction"))
        elif method == "predict":
            return None  # It stacks labels.
        else:
            members.append(_scores(member, method))
    n_stacked = len(top.slopes) - (model.n_features_in_ if model.passthrough else 0)
    slopes = top.slopes[:n_stacked]
    if model.passthrough:
        members.append(Composite.of(replace(top, slopes=top.slopes[n_stacked:], offset=0 * top.offset)))
        slopes = np.vstack([slopes, np.eye(len(top.offset))])
    joined = Composite.join(members)
    if joined is None or joined.n_outputs != len(slopes):
        return None
    return joined.then(Affine(slopes, top.offset)).then(final.link)
