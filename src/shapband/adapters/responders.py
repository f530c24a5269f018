"""The interface of a model that reads prompts, and its plainest kind: a function of a list of them."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shapband.adapters.identity import fingerprint
from shapband.adapters.outputs import as_payoffs
from shapband.adapters.predictor import Predictor, predictor
from shapband.adapters.probabilities import probabilities
from shapband.support.arrays import Floats, Ints
from shapband.support.checks import is_a
from shapband.support.rounding import ROUNDING
from shapband.support.terminal import clipped

Prompt = str | tuple[str, str] | list[dict[str, Any]] | dict[str, list[int]]
"""A text, a pair of texts, a chat, or a local model's tokens as `{"ids": [...]}`."""
DEFAULT_NEW_TOKENS = 64
_CHEAP_STEP = 1024
Deliver = Callable[[Sequence[int], Any], None]
"""Takes positions among the prompts, and their responses. May be called from any thread."""


class Responder(ABC):
    """Gives each prompt a row of numbers, or an answer. A refusal is an empty answer."""

    answers = False
    identity: Any = None
    """All that is known to decide a response, beside the prompt."""
    deterministic = False
    """Whether it is known to repeat its responses, but for rounding."""
    code: Any = None
    """The function that responds, unless `identity` names the model."""
    step = 64
    """How many prompts to take between checks of the deadline."""
    is_cheap = False
    """Whether a response is known to take less time than the surrogate's arithmetic would spend to save one."""
    rounding = ROUNDING
    classes: list[Any] | None = None
    exclusive = True
    """Whether an input belongs to just one of the classes."""
    scale: str | None = None

    @abstractmethod
    def respond(self, prompts: list[Prompt], deliver: Deliver) -> None:
        """Deliver each response as soon as it is there."""

    def rescale(self, responses: Floats) -> Floats:
        return responses

    def probabilities(self, prompt: Prompt, predictions: Floats, columns: Ints) -> tuple[Floats | None, str | None]:
        """The fields `probability` and `link` of a result, whose `predictions` are for these columns of a response."""
        return None, None


@dataclass(frozen=True)
class Target:
    """An answer whose likelihood is wanted."""

    text: str
    ids: tuple[int, ...] | None = None
    """The tokens that a local model produced, where the text may be cut into others."""
    takes_space: bool = False
    """Whether its first character is the space with which the prompt ends."""
    pieces: tuple[str, ...] | None = None
    """Each token's piece of the text, if each token is to have a log-probability of its own."""

    @property
    def identity(self) -> Any:
        """What stands for it in an archive."""
        name = self.text if self.ids is None else list(self.ids)
        return (name, self.takes_space, self.pieces) if self.takes_space or self.pieces else name


class Generator(ABC):
    """A model that answers a prompt, and may tell how likely it finds a given answer."""

    default_score: str
    likelihood_score = "logprob"
    """The `score` that `likelihood` gives."""

    @abstractmethod
    def answers(self, max_new_tokens: int | None) -> Responder: ...

    @abstractmethod
    def likelihood(self, targets: Sequence[Target]) -> Responder:
        """One number for each target, or for each of its pieces if it has them."""

    @abstractmethod
    def continuing(self, prompt: Prompt, text: str) -> Target:
        """A given answer, spelt as the model would give it after this prompt."""

    def own_targets(self, prompts: list[Prompt], max_new_tokens: int | None) -> list[Target] | None:
        """The model's own answers, or None if it tells no more of them than `answers` does."""
        return None

    def by_token(self, prompt: Prompt, target: Target) -> Target:
        """The target with its pieces. A model whose likelihood is "logprob" has this."""
        raise NotImplementedError

    def likelier_spelling(self, prompt: Prompt, text: str) -> Target:
        """With or without a space before it. "Paris" is a new word after "It is", and "able" is none after "unread"."""
        spellings, found = (Target(text), Target(" " + text)), list[Floats]()
        self.likelihood(spellings).respond([prompt], lambda _, logprobs: found.append(logprobs))
        return spellings[int(found[0].argmax())]


def piece_of(text: str, offset: int, starts: Sequence[int]) -> int:
    """Which piece of a text, given where each starts, holds the first visible character from `offset` on."""
    return max(bisect_right(starts, len(text) - len(text[offset:].lstrip())) - 1, 0)


def contents(prompt: Any) -> list[Any]:
    """The one text, the two of a pair, or each message's content."""
    if isinstance(prompt, str | tuple):
        return [prompt] if isinstance(prompt, str) else list(prompt)
    return [message.get("content") for message in prompt]


def with_contents(prompt: Any, changed: dict[int, str]) -> Any:
    """A copy of a prompt, in which some of its `contents` are replaced."""
    if isinstance(prompt, str):
        return changed[0]
    if isinstance(prompt, tuple):
        return tuple(changed.get(at, text) for at, text in enumerate(prompt))
    return [message | {"content": changed[at]} if at in changed else dict(message) for at, message in enumerate(prompt)]


def quoted(prompt: Prompt) -> str:
    """For an error message."""
    if isinstance(prompt, dict):
        return f"the token ids {clipped(str(prompt['ids']), 200)}"
    return f"'{clipped(' / '.join(map(str, contents(prompt))), 200)}'"


def check_answered(answer: str) -> None:
    """For the model's own answer to the whole text."""
    if not answer.strip():
        raise ValueError(
            "The model refused the whole text, or answered it with nothing, so there is no answer to explain. "
            "Pass one as `target`. A model that reasons first may need a larger max_new_tokens."
        )


class _Batched(Responder):
    def __init__(self, function: Callable[[Any], Any], batch_size: int | None) -> None:
        self.function, self.code, self.step = function, function, batch_size or self.step

    def respond(self, prompts: list[Prompt], deliver: Deliver) -> None:
        for start in range(0, len(prompts), self.step):
            batch = prompts[start : start + self.step]
            deliver(range(start, start + len(batch)), self._call(batch))

    @abstractmethod
    def _call(self, batch: list[Prompt]) -> Any: ...


class ScoringFunction(_Batched):
    """A function from a list of prompts to numbers, or a fitted pipeline that reads text."""

    def __init__(self, model: Any, scale: str | None, batch_size: int | None) -> None:
        predict = predictor(model, scale)
        self.is_cheap = _counts_words(model)
        super().__init__(predict.function, batch_size or (_CHEAP_STEP if self.is_cheap else None))
        self.finish, self.classes = replace(predict, function=np.asarray), predict.classes
        self.scale, self.code = predict.scale, model
        self.identity = ["scores", fingerprint(model), None if callable(model) else predict.scale]

    def _call(self, batch: list[Prompt]) -> Floats:
        returned = self.function(list(batch))
        if isinstance(returned, list | tuple) and returned and isinstance(returned[0], str):
            raise TypeError(
                f"model returned text such as {returned[0][:40]!r}. If these are answers, say how to score them, with "
                "score='tfidf' for one. If they are labels, return probabilities instead."
            )
        return as_payoffs(returned, len(batch), "model")

    def rescale(self, responses: Floats) -> Floats:
        return self.finish(responses)

    def probabilities(self, prompt: Prompt, predictions: Floats, columns: Ints) -> tuple[Floats | None, str | None]:
        def ask(own: Predictor) -> Floats:
            return replace(own, function=np.asarray)(as_payoffs(own.function([prompt]), 1, "model"))[0, columns]

        return probabilities(self.code, self.finish, predictions, ask, is_binary=len(self.classes or ()) == 2)


def _counts_words(model: Any) -> bool:
    """Whether this is a scikit-learn pipeline that starts from counts of words, or a search that chose one."""
    model = getattr(model, "best_estimator_", model)
    if is_a(model, "sklearn.pipeline", "Pipeline"):
        return _counts_words(model.steps[0][1])
    if is_a(model, "sklearn.pipeline", "FeatureUnion"):
        return all(_counts_words(part) for _, part in model.transformer_list)
    return any(
        is_a(model, "sklearn.feature_extraction.text", kind) for kind in ("CountVectorizer", "HashingVectorizer")
    )


class AnsweringFunction(_Batched):
    """A function from a list of prompts to one answer for each."""

    answers, identity = True, ("answers",)

    def _call(self, batch: list[Prompt]) -> list[str]:
        returned = self.function(list(batch))
        found = list(returned) if hasattr(returned, "__iter__") and not isinstance(returned, str) else []
        if len(found) != len(batch) or not all(answer is None or isinstance(answer, str) for answer in found):
            raise TypeError(
                f"With `score` or `target`, model must return one string for each of the {len(batch)} prompts of a "
                "call. If it returns scores, leave both out."
            )
        return [answer or "" for answer in found]
