"""A whole fitted model as a function of sums: through its pipelines, its link and any models that it wraps."""

from typing import Any

import numpy as np

from shapband.adapters import adapt
from shapband.adapters.links import Affine
from shapband.adapters.pipelines import unwrap
from shapband.adapters.structure import Composite


def read(model: Any, scale: str) -> Composite | None:
    """None for a model that is not a known function of trees, linear terms or product kernels.

    A binary classifier has two outputs, as its `Predictor` does. Raises NotUnderstood for such a model that cannot be
    read.
    """
    steps, final = unwrap(model, scale)
    adapter = adapt(final)
    found = adapter.structure(scale)
    if (
        found is None
        and scale == "prediction"
        and not adapter.predicts_its_own_way()
        and (link := adapter.inverse_link())
    ):
        margin = read(final, "margin")
        found = margin and margin.then(link)
    if found is None:
        return None
    composite = found if isinstance(found, Composite) else Composite.of(found)
    if scale == "margin" and len(adapter.classes() or []) == 2 and composite.n_outputs == 1:
        composite = composite.then(Affine.of(np.array([[-1, 1]])))
    return composite.after(steps)
