"""Adapters for what users bring: fitted models and containers of rows.

All that is known of a library is in the module of its name, in a subclass of `Adapter`, and other code reaches it
through `adapt`. To add a library, write that module, name the subclass `ADAPTER` there, and list it in `LIBRARIES`.
Such a module is imported on first use, and imports its library only inside the functions that need it.
"""

import pickle
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from numbers import Number
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shapband.adapters.links import Link
from shapband.adapters.links import identity as no_link
from shapband.adapters.structure import Composite, Structure
from shapband.support.checks import is_a

LIBRARIES = ("catboost", "xgboost", "lightgbm", "torch", "statsmodels", "sklearn")
"""scikit-learn is last, because the others' models may inherit from its classes."""

PATH_LENGTH = "path_length"
"""The scale on which an isolation forest is a sum of trees."""

_PREDICTING = {"predict", "predict_proba", "decision_function"}

Predict = Callable[[Any], Any]
"""Takes rows in their native container."""


class Scales(NamedTuple):
    """The function that gives each scale, or None for a scale that the model does not have."""

    prediction: Predict | None
    margin: Predict | None


@dataclass(frozen=True)
class Input:
    kind: str | None = None
    """`number`, `text`, `category`, `boolean`, `date`, `unused`, or None to go by the cells."""
    labels: tuple[Any, ...] | None = None
    takes_missing: bool = False
    blank: Any = np.nan
    """What stands for a missing text."""
    date_format: str | None = None
    confirm: Callable[[list[str]], None] | None = None
    """Refuses labels that were collected from the files, where the model's own cannot be read."""

    @property
    def is_number(self) -> bool:
        numbers = (isinstance(label, Number) and not isinstance(label, bool) for label in self.labels or ())
        return self.kind == "number" or (bool(self.labels) and all(numbers))


@dataclass(frozen=True)
class Inputs:
    names: list[str] | None = None
    each: list[Input] | None = None
    """None where not even their number is known."""
    spare_labels: tuple[tuple[Any, ...], ...] = ()
    """Lists of labels, in column order, where the model does not say which columns they are for."""


def adapt(model: Any) -> "Adapter":
    """The adapter for the library that made `model`, or the general one."""
    packages = {str(kind.__module__).partition(".")[0] for kind in model.__class__.__mro__}
    for adapter in map(_adapter_class, filter(packages.__contains__, LIBRARIES)):
        if adapter.handles(model):
            return adapter(model)
    return Adapter(model)


def adapter_of_file(start: bytes) -> "type[Adapter] | None":
    """The adapter that can load a file, given its first few thousand bytes. The libraries fix no suffixes."""
    return next((adapter for adapter in map(_adapter_class, LIBRARIES) if adapter.wrote(start)), None)


def unpack_container(data: Any, argument: str) -> tuple[Any, Any]:
    """The rows in a library's own container, such as a DMatrix, and their offsets or None. Other data is unchanged."""
    library = type(data).__module__.partition(".")[0]
    return (library in LIBRARIES and _adapter_class(library).rows_of(data, argument)) or (data, None)


def _adapter_class(library: str) -> "type[Adapter]":
    return import_module(f"{__name__}.{library}").ADAPTER


def input_names(model: Any) -> list[str] | None:
    """The columns that a model, or the owner of a method, was fitted on. None if it only numbered them."""
    names = adapt(getattr(model, "__self__", model)).stored_names()
    if names is None or all(re.fullmatch(f"(Column_)?{at}", str(name)) for at, name in enumerate(names)):
        return None
    return [str(name) for name in names]


def match_columns(names: list[str], columns: list[Any]) -> list[Any]:
    """The column that each of a model's `input_names` stands for, or the name itself if none does.

    A library may respell the names that it stores, and a wrapper passes on those of the model inside it. So the
    spelling of every library in use is tried, for any name that is not a column's as it stands.
    """
    spelt = {str(column): column for column in columns}
    if not spelt.keys() >= set(names):
        adapters = [_adapter_class(library) for library in LIBRARIES if library in sys.modules]
        spelt = {adapter.stored_name(column): column for adapter in adapters for column in columns} | spelt
    return [spelt.get(name, name) for name in names]


class Adapter:
    """What is known of one model. These defaults suit any object that follows scikit-learn's conventions."""

    title = ""
    """The library's name in messages."""
    knows_links = False
    """Whether a regressor's margin is found through its link function, and is never the log-odds of its output."""
    is_booster = False
    """A boosted classifier is explained on its margin by default, and its objective may give no probabilities."""
    forward: Callable[..., Any] | None = None
    """For a model that is itself callable, the way to call it on rows."""
    threaded_methods: tuple[str, ...] = ()
    """The methods that `limit_threads` replaces on the model."""

    def __init__(self, model: Any) -> None:
        self.model = model

    @staticmethod
    def handles(model: Any) -> bool:
        """Whether this object, whose class comes from the adapter's library or inherits from it, is a model."""
        return True

    @property
    def _is_library_class(self) -> bool:
        """Whether this is a model of one of the libraries, and not of a user's subclass."""
        return type(self) is not Adapter and type(self.model).__module__.partition(".")[0] in LIBRARIES

    # Inputs and outputs

    def stored_names(self) -> Any:
        return getattr(self.model, "feature_names_in_", None)

    @staticmethod
    def stored_name(column: Any) -> str:
        """How `stored_names` spells the label of a frame's column."""
        return str(column)

    def inputs(self) -> Inputs | None:
        """The type and labels of each input, if the model records them."""
        return None

    def classes(self) -> list[Any] | None:
        """None unless the model has one set of classes."""
        classes = getattr(self.model, "classes_", None)
        if classes is None or not len(classes) or np.ndim(classes[0]):
            return None
        return np.asarray(classes).tolist()

    def output_names(self) -> list[Any] | None:
        """Of a model that has no `classes`."""
        return None

    def has_probabilities(self) -> bool:
        return hasattr(self.model, "predict_proba") and not is_a(self.model, "sklearn.base", "RegressorMixin")

    def finds_clusters(self) -> bool:
        return is_a(self.model, "sklearn.base", "ClusterMixin", "DensityMixin")

    # Predicting

    def check_fitted(self) -> None:
        if self._is_library_class and is_a(self.model, "sklearn.base", "BaseEstimator"):
            from sklearn.utils.validation import check_is_fitted

            check_is_fitted(self.model, msg="model is a %(name)s that is not fitted. Call its fit method first.")

    def scales(self, classes: list[Any] | None) -> Scales:
        model, scores = self.model, getattr(self.model, "decision_function", None)
        if classes:
            if getattr(model, "decision_function_shape", None) == "ovo" and len(classes) > 2:
                if not hasattr(model, "predict_proba"):
                    raise ValueError(
                        "model scores pairs of classes, not classes. Set its decision_function_shape='ovr'."
                    )
                scores = None
            return Scales(getattr(model, "predict_proba", None), scores)
        if hasattr(model, "classes_"):
            if not hasattr(model, "predict_proba") or any(len(labels) > 2 for labels in model.classes_):
                raise TypeError(
                    "model has several sets of classes, and no chance of yes for each. Pass a function that returns "
                    "the probabilities you want."
                )
            return Scales(partial(_predict_yes, model), scores)
        if self.has_probabilities():  # with no classes_, as in a mixture model
            return Scales(model.predict_proba, scores)
        if self.finds_clusters():
            raise TypeError(
                "model predicts cluster labels. Pass a function that returns scores, such as its transform."
            )
        if scores:  # an outlier detector, which predicts only labels
            return Scales(None, scores)
        return Scales(model.predict, self.regression_margin())

    def regression_margin(self) -> Predict | None:
        """The function that gives a regressor's prediction before the inverse of its link, if that link is known."""
        return None

    def has_link(self) -> bool:
        """Whether this is a regressor that is known to have a link other than the identity."""
        return False

    def is_poisson(self) -> bool:
        """Whether this is a regressor that was fitted by the Poisson deviance."""
        return False

    def margin_is_a_sum(self) -> bool:
        """Whether a classifier's margin is a sum of trees or of linear terms, which makes it the default scale."""
        return self.is_booster or hasattr(self.model, "coef_")

    def scale_of_trees(self) -> str | None:
        """The scale on which the model is a sum of trees, where its default scale is not."""
        return "margin" if self.is_booster and not self.classes() and self.inverse_link() is not no_link else None

    def path_length(self) -> Predict | None:
        """For an isolation forest, the function that gives the mean over its trees."""
        return None

    # Structure

    def structure(self, scale: str) -> Structure | Composite | None:
        """The model as a sum or, if it is made of other models, as a function of sums. Otherwise None.

        A prediction that is `inverse_link` of a margin is None too. Raises NotUnderstood for a model of a known kind
        that cannot be read.
        """
        return None

    def inverse_link(self) -> Link | None:
        """The function from the margins to the predictions, where it is known. Two classes have two of each."""
        return None

    def replaced_by_offset(self) -> Any:
        """The constant in the margin that the library leaves out when it is given an offset."""
        return 0.0

    def predicts_its_own_way(self) -> bool:
        """Whether a user's subclass changes how the model predicts, so that nothing but calling it can be trusted."""
        own = (kind for kind in type(self.model).__mro__ if kind.__module__.partition(".")[0] not in LIBRARIES)
        return any(vars(kind).keys() & _PREDICTING for kind in own)

    def has_plain_trees(self) -> bool:
        """Whether the library's own code predicts, by adding up trees whose splits each look at one column."""
        return False

    @property
    def _is_unaltered(self) -> bool:
        return self._is_library_class and not vars(self.model).keys() & _PREDICTING

    def n_parameters(self) -> int:
        """Of a network, whose size tells how costly a call is."""
        return 0

    # Identity

    def fingerprint(self, method: str | None = None) -> str | None:
        """A hash of the parameters that is the same in any process. None if the object's state may mean anything."""
        return pickled_hash((self.model, method)) if self._is_library_class else None

    def checksum(self) -> Any:
        """Numbers, quick to get, that change when the model is loaded or trained further in place."""
        return None

    # Files and containers

    @staticmethod
    def rows_of(data: Any, argument: str) -> tuple[Any, Any] | None:
        """If `data` is the library's own container: its rows as an array or frame, and their offsets or None."""
        return None

    @staticmethod
    def wrote(start: bytes) -> bool:
        """Whether a file that starts so is in the library's own format."""
        return False

    @staticmethod
    def load(path: Path, require: Callable[..., Any]) -> Any:
        """The model in a file that the library `wrote`.

        `require(module, purpose, without=...)` imports the library, and need not import the modules in `without`.
        """
        raise NotImplementedError

    # Threads

    def sets_own_threads(self) -> bool:
        """Whether the model has a number of threads that overrides the process's."""
        return is_a(self.model, "sklearn.base", "BaseEstimator") and "n_jobs" in vars(self.model)

    def limit_threads(self, threads: int) -> None:
        """Change a model that sets its own threads, so that it uses at most these."""
        # None means one thread, or the process's limit.
        if self.model.n_jobs is not None and not 0 < self.model.n_jobs <= threads:
            self.model.n_jobs = threads


def _predict_yes(model: Any, rows: Any) -> Any:
    chances = model.predict_proba(rows)
    return chances_of_yes(chances, model.classes_) if isinstance(chances, list) else chances


def chances_of_yes(chances: Any, classes: Any) -> Any:
    """(rows, targets), from each target's (rows, classes). Yes is the second class, and a target may have seen one."""
    pairs = zip(chances, classes, strict=True)
    return np.column_stack(
        [each[:, 1] if len(labels) == 2 else each[:, 0] * (labels[0] == 1) for each, labels in pairs]
    )


def pickled_hash(thing: Any) -> str | None:
    import joblib

    try:
        return joblib.hash(thing)
    except (pickle.PicklingError, AttributeError, TypeError, ValueError):  # a pipeline around a lambda, say
        return None
