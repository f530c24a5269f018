"""The numbers of a run, gathered row by row before they become a `Result`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from shapband.core.estimand import Estimand
from shapband.core.goals import Goal
from shapband.core.ranking import Evidence
from shapband.support.arrays import Floats, Ints, Masks

_HISTORY_LENGTH = 32
TERM_FIELDS = ("values", "standard_error", "dof", "leaders", "correlation")
"""The fields of an outcome or a result that describe the players. With `pair_` before them, they describe the pairs."""


@dataclass(frozen=True)
class Outcome:
    """Every array has a first axis of rows, and those that depend on the output have a last axis of outputs."""

    values: Floats
    standard_error: Floats
    dof: np.ndarray
    leaders: np.ndarray
    correlation: np.ndarray
    pair_values: Floats
    pair_standard_error: Floats
    pair_dof: np.ndarray
    pair_leaders: np.ndarray
    pair_correlation: np.ndarray
    base: Floats
    prediction: Floats
    columns: Ints
    """Which of the model's outputs each output is."""
    n_evals: Ints
    stop_reason: np.ndarray
    enumerated: Masks
    used_up: Masks
    """Rows that stopped because the imputation's draws allow no narrower interval."""
    noisy: Masks
    history: np.ndarray

    @classmethod
    def blank(cls, n_rows: int, estimand: Estimand, n_outputs: int, goal: Goal, is_exact: bool = False) -> "Outcome":
        """Rows that have not been reached. Refuses more pairs than can be held.

        For exact rows, values are left unset. Errors and history never change, so they are views of one number.
        """
        constant: Callable[..., np.ndarray] = _view_of_one if is_exact else np.full
        estimand.check_size(n_rows, n_outputs)
        terms: dict[str, np.ndarray] = {}
        for prefix, count in (("", estimand.n_players), ("pair_", estimand.n_pairs)):
            cube, n_leaders = (n_rows, count, n_outputs), goal.n_leaders(count)
            terms[f"{prefix}values"] = np.empty(cube) if is_exact else np.full(cube, np.nan)
            terms[f"{prefix}standard_error"] = constant(cube, 0 if is_exact else np.nan, float)
            terms[f"{prefix}dof"] = constant(cube, np.inf, np.float32)
            terms[f"{prefix}leaders"] = np.zeros((n_rows, n_leaders, n_outputs), np.int32)
            terms[f"{prefix}correlation"] = np.zeros((n_rows, n_leaders, n_leaders, n_outputs), np.float32)
        return cls(
            **terms,
            base=np.full((n_rows, n_outputs), np.nan),
            prediction=np.full((n_rows, n_outputs), np.nan),
            columns=np.full((n_rows, n_outputs), -1),
            n_evals=np.zeros(n_rows, np.intp),
            stop_reason=np.array("deadline", "U11").repeat(n_rows),
            enumerated=np.zeros(n_rows, bool),
            used_up=np.zeros(n_rows, bool),
            noisy=np.zeros(n_rows, bool),
            history=constant((n_rows, _HISTORY_LENGTH, 2), np.nan, np.float32),
        )

    def put(self, rows: Ints, evidence: list[Evidence], known: Masks) -> None:
        """`evidence` is for the players, and then for any pairs. Errors that are not `known` become NaN."""
        for prefix, one in zip(("", "pair_"), evidence, strict=False):
            for name in TERM_FIELDS:
                cases = getattr(one, name)
                by_row = cases.reshape(len(rows), -1, *cases.shape[1:])
                getattr(self, prefix + name)[rows] = by_row.transpose(0, *range(2, by_row.ndim), 1)
        if not known.all():
            self.forget_errors(rows, known)

    def forget_errors(self, rows: Ints | slice, known: Masks | bool = False) -> None:
        for errors in (self.standard_error, self.pair_standard_error):
            errors[rows] = np.where(known, errors[rows], np.nan)

    def note(self, rows: Ints, evaluations: Ints, width: Floats) -> None:
        """Add an interim check to each row's history. Once that is full, the latest takes the last place."""
        look = np.minimum(np.count_nonzero(self.history[rows, :, 0] >= 0, axis=1), _HISTORY_LENGTH - 1)
        self.history[rows, look, 0], self.history[rows, look, 1] = evaluations, width

    def end(self, n_evals: Ints) -> None:
        """Record each row's evaluations, and count those that followed its last check towards that check."""
        self.n_evals[:], looks = n_evals, np.count_nonzero(self.history[..., 0] >= 0, axis=1)
        self.history[looks > 0, looks[looks > 0] - 1, 0] = n_evals[looks > 0]

    @property
    def interrupted(self) -> bool:
        return bool((self.stop_reason == "interrupted").any())

    def paste(self, start: int, part: "Outcome") -> None:
        for whole, piece in zip(vars(self).values(), vars(part).values(), strict=True):
            if whole.flags.writeable:
                whole[start : start + len(piece)] = piece


def _view_of_one(shape: tuple[int, ...], number: float, dtype: type) -> np.ndarray:
    return np.broadcast_to(np.array(number, dtype), shape)
