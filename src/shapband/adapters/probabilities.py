"""A classifier's own probabilities, which results show beside values on any scale."""

from collections.abc import Callable
from typing import Any

import numpy as np

from shapband.adapters import adapt
from shapband.adapters.links import softmax
from shapband.adapters.offset import add_offset
from shapband.adapters.pipelines import unwrap
from shapband.adapters.predictor import Predictor, predictor
from shapband.support.arrays import Floats


def probabilities(
    model: Any,
    predict: Predictor,
    predictions: Floats,
    ask: Callable[[Predictor], Floats],
    is_binary: bool,
    are_own: bool = True,
    has_offset: bool = False,
    are_all: bool = False,
) -> tuple[Floats | None, str | None]:
    """The probability behind each prediction, and the link between the two. None twice if the model gives none.

    `ask` gives a predictor's answers for the same inputs and classes as `predictions`. `are_own` says whether those
    came from the model itself, and not from an approximation of it, and `are_all` whether they hold every class, in
    order.
    """
    from scipy.special import expit

    if predict.log_odds:
        return expit(predictions), "logit"
    if not (predict.classes or predict.gives_probabilities):
        return None, None
    if predict.scale == "prediction" and are_own:
        return predictions, "identity"
    try:
        own = predictor(model := getattr(model, "__self__", model), "prediction")
        own = add_offset(model, own) if has_offset else own
    except (TypeError, ValueError):  # which say that the classifier has only its margin
        return None, None
    if not own.gives_probabilities:
        return None, None
    # A booster's objective names its link. Other models are asked, since a margin alone does not say how it becomes a
    # probability: AdaBoost and a modified Huber loss each have their own rule.
    adapter, is_margin = adapt(unwrap(model)[1]), predict.scale == "margin"
    is_known = adapter.is_booster and not adapter.predicts_its_own_way() and is_margin and are_own
    link = adapter.inverse_link() if is_known else None
    probability = link(predictions) if link and (are_all or (is_binary and link is not softmax)) else ask(own)
    is_binary_margin = is_margin and is_binary
    is_logit = is_binary_margin and np.allclose(expit(predictions), probability, rtol=0, atol=1e-5, equal_nan=True)
    return probability, "logit" if is_logit else None
