"""scikit-learn's estimators: their link functions, and their trees and coefficients. Other modules have the rest."""

from functools import partial
from typing import Any

import numpy as np

from shapband.adapters import PATH_LENGTH, Adapter, Predict, chances_of_yes
from shapband.adapters.links import Chain, Link, identity, normalize, sigmoid, softmax
from shapband.adapters.pipelines import unwrap
from shapband.adapters.sklearn_kernels import read_kernel_machine
from shapband.adapters.sklearn_wrappers import read_wrapper
from shapband.adapters.structure import (
    DOUBLE,
    SINGLE,
    Composite,
    Ensemble,
    Linear,
    NotUnderstood,
    Structure,
    Trees,
    is_sparse,
    numbers,
    plain,
    set_bits,
)
from shapband.support.arrays import Floats, Ints
from shapband.support.checks import is_a

_NUMERIC_SPLIT, _LISTED_SPLIT = 0, 1


class SklearnAdapter(Adapter):
    knows_links = True

    def regression_margin(self) -> Predict | None:
        if link := _link(self.model):
            return partial(_apply_link, link, self.model.predict)
        return self.model.predict if _has_identity_link(self.model) else None

    def has_link(self) -> bool:
        return _link(self.model) is not None

    def is_poisson(self) -> bool:
        settings = [getattr(self.model, name, None) for name in ("loss", "criterion")]
        return "poisson" in settings or is_a(self.model, "sklearn.linear_model", "PoissonRegressor")

    def margin_is_a_sum(self) -> bool:
        boosted = "GradientBoostingClassifier", "HistGradientBoostingClassifier", "AdaBoostClassifier"
        return super().margin_is_a_sum() or is_a(self.model, "sklearn.ensemble", *boosted)

    def scale_of_trees(self) -> str | None:
        if self.path_length():
            return PATH_LENGTH
        return "margin" if self.has_link() else None

    def path_length(self) -> Predict | None:
        return partial(_path_length, self.model) if is_a(self.model, "sklearn.ensemble", "IsolationForest") else None

    def structure(self, scale: str) -> Structure | Composite | None:
        model, is_classifier = self.model, hasattr(self.model, "classes_")
        if members := _averaged_trees(model):
            return None if is_classifier and scale == "margin" else _average(model, members, is_classifier)
        if not self.predicts_its_own_way() and (found := read_wrapper(model, scale)):
            return found
        if scale == "prediction" and (is_classifier or self.has_link()):
            return None
        if is_a(model, "sklearn.ensemble", "GradientBoostingRegressor", "GradientBoostingClassifier"):
            return _boosting(model)
        if is_a(model, "sklearn.ensemble", "HistGradientBoostingRegressor", "HistGradientBoostingClassifier"):
            return _histogram_boosting(model)
        linear = _linear(model.estimator_ if is_a(model, "sklearn.linear_model", "RANSACRegressor") else model)
        if linear or self.predicts_its_own_way():
            return linear
        if is_a(model, "sklearn.ensemble", "AdaBoostClassifier", "AdaBoostRegressor"):
            return _adaboost(model)
        if is_a(model, "sklearn.ensemble", "IsolationForest"):
            return _isolation_forest(model, scale)
        return read_kernel_machine(model)

    def has_plain_trees(self) -> bool:
        kinds = "RandomForest", "ExtraTrees", "GradientBoosting", "HistGradientBoosting"
        names = (kind + task for kind in kinds for task in ("Regressor", "Classifier"))
        is_trees = is_a(self.model, "sklearn.ensemble", *names) or is_a(self.model, "sklearn.tree", "BaseDecisionTree")
        return is_trees and self._is_unaltered

    def inverse_link(self) -> Link | None:
        model, classes = self.model, self.classes()
        if classes is None:
            return np.exp if self.has_link() else identity if _has_identity_link(model) else None
        is_binary, loss = len(classes) == 2, getattr(model, "loss", None)
        if is_a(model, "sklearn.ensemble", "AdaBoostClassifier"):
            return sigmoid if is_binary else partial(softmax, steepness=1 / (len(classes) - 1))
        if is_a(model, "sklearn.linear_model", "SGDClassifier") and loss in ("log_loss", "modified_huber"):
            each = sigmoid if loss == "log_loss" else _clipped_line
            return each if is_binary else Chain(each, normalize)
        if (
            is_a(model, "sklearn.ensemble", "GradientBoostingClassifier", "HistGradientBoostingClassifier")
            or is_a(model, "sklearn.linear_model", "LogisticRegression")
            or is_a(model, "sklearn.discriminant_analysis", "LinearDiscriminantAnalysis")
        ):
            return partial(sigmoid, steepness=2 if loss == "exponential" else 1) if is_binary else softmax
        return None


ADAPTER = SklearnAdapter


# Link functions


def _link(model: Any) -> Predict | None:
    """scikit-learn's GLMs and boosted Poisson and gamma regressors keep their link in their loss."""
    if is_a(model, "sklearn.neural_network", "MLPRegressor"):
        return np.log if model.out_activation_ == "exp" else None
    link = getattr(getattr(model, "_base_loss", None) or getattr(model, "_loss", None), "link", None)
    return None if link is None or type(link).__name__ == "IdentityLink" else link.link


def _has_identity_link(model: Any) -> bool:
    """True for scikit-learn's own regressors with no link anywhere inside them."""
    model = unwrap(model)[1]
    predicting_class = next((kind for kind in type(model).__mro__ if "predict" in vars(kind)), object)
    if not predicting_class.__module__.startswith("sklearn.") or _link(model):
        return False
    if is_a(model, "sklearn.compose", "TransformedTargetRegressor"):
        return False
    members = getattr(model, "estimators_", None)
    if isinstance(members, np.ndarray):  # gradient boosting's own trees
        return True
    if members is None:
        members = [getattr(model, "estimator_", getattr(model, "estimator", None))]
    members = [*members, getattr(model, "final_estimator_", None)]
    return all(_has_identity_link(member) for member in members if member is not None)


def _clipped_line(margins: Floats) -> Floats:
    return (np.clip(margins, -1, 1) + 1) / 2


def _apply_link(link: Predict, predict: Predict, rows: Any) -> Any:
    return link(predict(rows))


# Reading trees and coefficients


def _averaged_trees(model: Any) -> list[Any]:
    forests = "RandomForestRegressor", "RandomForestClassifier", "ExtraTreesRegressor", "ExtraTreesClassifier"
    averages = is_a(model, "sklearn.ensemble", *forests, "BaggingRegressor", "BaggingClassifier")
    members = model.estimators_ if averages else [model]
    return members if is_a(members[0], "sklearn.tree", "BaseDecisionTree") else []


def _average(model: Any, members: list[Any], is_classifier: bool) -> Ensemble:
    # Each tree of a bag has its own choice of columns, and knows only the classes of its own sample.
    subsets = getattr(model, "estimators_features_", None)
    trees = []
    for i, member in enumerate(members):
        values = member.tree_.value.reshape(member.tree_.node_count, -1) / len(members)
        if is_classifier and member.n_outputs_ > 1:  # each target's chance of yes
            by_target = values.reshape(len(values), member.n_outputs_, -1).transpose(1, 0, 2)
            values = chances_of_yes(by_target, model.classes_)
        if subsets is not None and is_classifier:
            values = values @ np.eye(model.n_classes_)[member.classes_]
        trees.append(_tree(member, values, columns=None if subsets is None else subsets[i]))
    coder = model if getattr(model, "is_categorical_", None) is not None else None
    return Ensemble(Trees.join(trees), np.zeros(trees[0].values.shape[1]), partial(_encode, coder))


def _boosting(model: Any) -> Ensemble:
    if not (isinstance(model.init_, str) or is_a(model.init_, "sklearn.dummy", "DummyRegressor", "DummyClassifier")):
        raise NotUnderstood(f"its trees are added to a {type(model.init_).__name__}, given as init, not to a constant")
    trees = [_tree(member, model.learning_rate * member.tree_.value[:, 0]) for member in model.estimators_.ravel()]
    offset = model._raw_predict_init(np.zeros((1, model.n_features_in_), np.float32))[0]
    return Ensemble(Trees.join(trees, range(len(offset))), offset, partial(_encode, None))


def _adaboost(model: Any) -> Ensemble | Composite | None:
    """A classifier sums its trees' weighted votes. A regressor takes the weighted median of its trees."""
    members, encode = model.estimators_, partial(_encode, None)
    if not is_a(members[0], "sklearn.tree", "BaseDecisionTree"):
        return None
    weights = model.estimator_weights_[: len(members)]
    if not hasattr(model, "classes_"):
        each = Trees.join([_tree(member, member.tree_.value[:, 0]) for member in members], range(len(members)))
        return Composite.of(Ensemble(each, np.zeros(len(members)), encode)).then(partial(_weighted_median, weights))
    trees, n_classes = [], len(model.classes_)
    for member, weight in zip(members, weights / model.estimator_weights_.sum(), strict=True):
        is_voted = member.classes_[member.tree_.value[:, 0].argmax(axis=1), None] == model.classes_
        votes = weight * np.where(is_voted, 1, -1 / max(n_classes - 1, 1))
        trees.append(_tree(member, votes[:, 1:] - votes[:, :1] if n_classes == 2 else votes))
    return Ensemble(Trees.join(trees), np.zeros(trees[0].values.shape[1]), encode)


def _weighted_median(weights: Floats, predictions: Floats) -> Floats:
    order = np.argsort(predictions, axis=1)
    totals = weights[order].cumsum(axis=1)
    middle = (totals >= totals[:, -1:] / 2).argmax(axis=1)[:, None]
    return np.take_along_axis(predictions, np.take_along_axis(order, middle, 1), 1)


def _isolation_forest(model: Any, scale: str) -> Composite:
    """The decision function is -2^(-h / c) - offset, for the trees' mean path length h (Liu, Ting and Zhou 2008)."""
    trees, is_subset = [], model._max_features != model.n_features_in_
    for at, member in enumerate(model.estimators_):
        lengths = model._decision_path_lengths[at] + model._average_path_length_per_tree[at] - 1
        columns = model.estimators_features_[at] if is_subset else None
        trees.append(_tree(member, lengths[:, None] / len(model.estimators_), columns=columns))
    lengths = Composite.of(Ensemble(Trees.join(trees), np.zeros(1), partial(_encode, None)))
    return lengths if scale == PATH_LENGTH else lengths.then(partial(_normality, _usual_length(model), model.offset_))


def _usual_length(model: Any) -> float:
    from sklearn.ensemble._iforest import _average_path_length

    return _average_path_length([model._max_samples])[0]


def _path_length(model: Any, rows: Any) -> Floats:
    return -np.log2(-model.score_samples(rows)) * _usual_length(model)


def _normality(usual_length: float, offset: float, lengths: Floats) -> Floats:
    return -np.exp2(lengths / -usual_length) - offset


def _tree(member: Any, values: Floats, columns: Ints | None = None) -> Trees:
    nodes = member.tree_.__getstate__()["nodes"]
    categories = {}
    if "split_kind" in nodes.dtype.names:
        for node in np.flatnonzero((nodes["left_child"] >= 0) & (nodes["split_kind"] != _NUMERIC_SPLIT)):
            if nodes["split_kind"][node] != _LISTED_SPLIT:
                raise NotUnderstood("its trees split categories at random, by a hash")
            categories[int(node)] = set_bits(~nodes["left_cat_bitset"][node])
    return Trees(
        nodes["left_child"],
        nodes["right_child"],
        nodes["feature"] if columns is None else columns.take(nodes["feature"], mode="clip"),
        nodes["threshold"],
        nodes["missing_go_to_left"] == 0,
        nodes["weighted_n_node_samples"],
        values,
        categories,
    )


def _encode(coder: Any, rows: Any, features: Ints) -> Floats:
    if coder is not None:
        rows = coder._validate_X_predict(rows, True) if hasattr(coder, "tree_") else coder._validate_X_predict(rows)
    return numbers(rows, features, np.float32)


def _histogram_boosting(model: Any) -> Ensemble:
    offset = model._baseline_prediction.ravel()
    trees = Trees.join([_histogram_tree(member) for stage in model._predictors for member in stage], range(len(offset)))
    coder, sources = model._preprocessor, None
    if coder is not None:
        # It numbers the categories, makes unknown ones missing, and moves those columns to the front.
        sources = [[column] for column in np.argsort(~model.is_categorical_, kind="stable")]
    return Ensemble(trees, offset, partial(_encode_histogram, coder), sources=sources)


def _histogram_tree(member: Any) -> Trees:
    nodes, sets = member.nodes, member.raw_left_cat_bitsets
    categorical = np.flatnonzero(nodes["is_categorical"] & (nodes["is_leaf"] == 0)) if len(sets) else ()
    return Trees(
        np.where(nodes["is_leaf"], -1, nodes["left"].astype(np.intp)),
        nodes["right"],
        nodes["feature_idx"],
        nodes["num_threshold"],
        nodes["missing_go_to_left"] == 0,
        nodes["count"],
        nodes["value"][:, None],
        {int(node): set_bits(~sets[nodes["bitset_idx"][node]]) for node in categorical},
    )


def _encode_histogram(coder: Any, rows: Any, features: Ints) -> Floats:
    return numbers(rows if coder is None else coder.transform(rows), features, float)


def _linear(model: Any) -> Linear | None:
    homes = "sklearn.linear_model", "sklearn.svm", "sklearn.discriminant_analysis", "sklearn.cross_decomposition"
    if not any(kind.__module__.startswith(homes) for kind in type(model).__mro__) or not hasattr(model, "coef_"):
        return None
    if is_a(model, "sklearn.svm", "SVC", "NuSVC") and len(model.classes_) > 2:
        return None  # Its scores count votes between pairs of classes.
    slopes = np.atleast_2d(model.coef_.toarray() if is_sparse(model.coef_) else model.coef_).T
    offset = -model.offset_ if hasattr(model, "offset_") else model.intercept_
    offset = np.zeros(slopes.shape[1]) + np.ravel(offset)
    if hasattr(model, "_x_mean"):  # Partial least squares centres its input.
        offset -= model._x_mean @ slopes
    return Linear(slopes.astype(float), offset, _encode_linear, SINGLE if slopes.dtype == np.float32 else DOUBLE)


def _encode_linear(rows: Any, features: Ints) -> Any:
    rows = plain(rows)
    return rows[:, features].astype(float) if is_sparse(rows) else numbers(rows, features, float)
