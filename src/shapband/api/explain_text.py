"""The entry point for text."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shapband.adapters.openai import Endpoint
from shapband.adapters.outputs import Outputs
from shapband.adapters.responders import AnsweringFunction, Generator, Responder, ScoringFunction, Target
from shapband.adapters.transformers import Classifier, LanguageModel, Network, SpanExtractor, ZeroShot, as_network
from shapband.api.estimate import game_result, load_code, on_workers
from shapband.api.keywords import with_shared_keywords
from shapband.api.results import warn_if_short
from shapband.core.estimand import Estimand
from shapband.core.options import Options
from shapband.core.outcome import Outcome
from shapband.core.protocol import Estimator
from shapband.estimators.kernel import Kernel
from shapband.games.function import FunctionGame
from shapband.games.text.document import Document, TokenDocument, is_one_text
from shapband.games.text.game import TextGame, play_together
from shapband.games.text.scoring import Scorer, Scoring
from shapband.games.text.similarity import similarity
from shapband.loop.block import BlockLoop
from shapband.loop.clock import Clock
from shapband.loop.driver import Progress, drive_together
from shapband.loop.evaluator import Batch
from shapband.loop.plan import Plan
from shapband.result import Result, TextResults, with_output_axis
from shapband.support.arrays import Floats, unpack
from shapband.support.checks import check_count, check_number, is_a

_TEXTS_AT_ONCE = 32
"""Their runs are stepped together. That fills a model's batches, and each run may hold some megabytes."""
_CHEAP_CAP = 20
"""Times the default cap, for a model that counts words."""
_LIKELIHOODS = {"logprob": "log-probability", "probability": "probability"}
"""The names of these scores' scales."""


def default_cap(n_players: int) -> int:
    """Evaluations, when no budget is given."""
    return max(2_500, 10 * n_players)


@with_shared_keywords
def explain_text(
    model: Any,
    text: Any,
    *,
    unit: Any = "word",
    output: Any = None,
    target: str | Sequence[str] | None = None,
    contrast: str | None = None,
    answer_unit: str | None = None,
    score: Any = None,
    mask: str | None = None,
    scale: str | None = None,
    roles: str | Sequence[str] = "user",
    template: bool = True,
    max_new_tokens: int | None = None,
    unanswered: float | None = None,
    method: str | Estimator = "auto",
    index: str | ArrayLike = "shapley",
    interactions: bool | str | Iterable[tuple[Any, Any]] = False,
    pair_index: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    top_k: int | None = None,
    direction: str = "absolute",
    tie_tol: float = 0.05,
    budget: int | None = None,
    budget_fraction: float | None = None,
    deadline: float | None = None,
    confidence: float = 0.95,
    noisy: bool | None = None,
    rng: int | np.random.Generator | None = 0,
    batch_size: int | None = None,
    workers: Any = 1,
    archive: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> Any:
    """Find how far each part of a text moved a classifier's score or a language model's answer.

    An evaluation is one prompt. With no budget, a run ends after at most 2,500 of them, or after 10 for each player if
    that is more. A scikit-learn pipeline that counts words is cheap, and gets 20 times as many.

    Parameters
    ----------
    model : callable, transformers model, scikit-learn pipeline or Endpoint
        A function takes a list of strings and returns their scores, or their answers if `score` or `target` is given.
        A transformers model is a hub name, a folder, a model, a ``(model, tokenizer)`` pair or a pipeline. It may
        classify, rerank, generate, or pick the answer to a question out of a context.
    text : str, tuple, list of dict, or a list of those
        A string, a tuple of two strings as rerankers take, or the messages of a chat. A list, array or Series of
        those is a data set, whose texts share the model's calls. `budget` is then for each text, and `deadline` for
        them all.
    unit : {"word", "token", "sentence"}, list, mapping or callable, default "word"
        The players. A list holds ``(start, end)`` pairs or pieces of the text, and a mapping also names them. A
        tokenizer, or a function from a text to such a list, finds them. What is not a player stays fixed.
    output : label, int, list, "predicted" or "all", optional
        The classes to explain. The default is the second class of two, and otherwise all.
    target : str or list of str, optional
        The answer to score, or several with one output for each. The default is the model's own answer to the whole
        text.
    contrast : str, optional
        Another answer, whose score is subtracted from the target's. The values then say why the model prefers the
        target to it.
    answer_unit : {"token", "word", "sentence"}, optional
        Gives one output for each such part of the answer, from the same evaluations. The parts' values add up to the
        whole answer's, and goals apply to each part. It needs ``score="logprob"``.
    score : {"logprob", "probability", "tfidf", "embedding"}, Embedding or callable, optional
        How an answer becomes a number. A function takes the target and an answer. The default is "logprob" for a
        transformers language model, "probability" for a model that picks a span, and otherwise "tfidf".
    mask : str, optional
        What stands in for an absent player. By default the player is deleted.
    scale : {"prediction", "margin"}, optional
        Whether to explain a classifier's probability or its log-odds.
    roles : str or list of str, default "user"
        Whose messages in a chat hold players. In a pair both texts do, unless this is "first" or "second".
    template : bool, default True
        False gives a string to a local chat model as it is, and not as a user's message.
    max_new_tokens : int, optional
        The longest answer to generate. The default is a pipeline's own setting, or else 64. An endpoint whose
        model counts its hidden reasoning gets 25,000.
    unanswered : float, optional
        The payoff of a refusal or an empty answer, which is otherwise an error.

    Returns
    -------
    Result or TextResults
        A value and an interval for each player. Its `spans` place the players in its `text`, and its `answer` is the
        answer that was scored. A data set gives a `TextResults`, which is a sequence of these.

    Examples
    --------
    >>> import shapband
    >>> def praise(texts):
    ...     return [2.0 * ("good" in text) - ("slow" in text) for text in texts]
    >>> result = shapband.explain_text(praise, "slow but good")
    >>> result.values.round(6).tolist()
    [-1.0, 0.0, 2.0]
    >>> results = shapband.explain_text(praise, ["Very good!", "good, if slow"])
    >>> results.importance()[["feature", "importance", "count"]].head(2)
      feature  importance  count
    0    good         2.0      2
    1    slow         1.0      1
    """
    options = replace(Options.of(locals()), is_text=True, each_output=answer_unit is not None)
    model, texts = _opened(model, options.batch_size, template), _labelled(text)
    documents = _documents(model, texts, partial(_document, model, unit=unit, mask=mask, roles=roles))
    if all(given is None for given in (score, target, contrast, answer_unit)) and not _generates(model):
        responder, scoring = _classifier(model, scale, output, options.batch_size), None
        scale = responder.scale
    else:
        if scale is not None:
            raise ValueError(f"scale={scale!r} is for classifiers. For a model that answers, choose with `score`.")
        generator = _generator(model)
        scoring, scale = _scoring(generator, target, contrast, answer_unit, score, unanswered, max_new_tokens)
        length = scoring.max_new_tokens
        responder = generator.answers(length) if generator else AnsweringFunction(model, options.batch_size)
    if isinstance(model, Endpoint) and options.workers != 1:
        raise ValueError("workers does not apply to an endpoint. Raise Endpoint(..., concurrency=) instead.")
    scorer = Scorer(documents, responder, scoring, archive)
    if options.noisy is None and scorer.deterministic:  # or rounding in half precision would pass for noise
        options = replace(options, noisy=False)
    results = [replace(result, scale=scale) for result in _run(scorer, output, options)]
    if is_one_text(text):
        return results[0]
    return TextResults(replace(result, row_labels=label) for result, (label, _) in zip(results, texts, strict=True))


# Checking the arguments


def _opened(model: Any, batch_size: int | None, template: bool) -> Any:
    if network := as_network(model, batch_size, template):
        return network
    if not (callable(model) or hasattr(model, "predict") or isinstance(model, Endpoint)):
        raise TypeError(
            f"model is a {type(model).__name__}. Pass a function of a list of strings, a transformers model or its "
            "name, or shapband.Endpoint(client, name) for an openai client."
        )
    return model


def _labelled(text: Any) -> list[tuple[Any, Any]]:
    """Each text, with its position in the data set or its label in a Series."""
    if hasattr(text, "columns"):
        raise TypeError("text is a table. Pass its column of texts, or list(zip(first, second)) for pairs.")
    if is_one_text(text):
        return [(0, text)]
    if not (texts := list(text.items() if is_a(text, "pandas", "Series") else enumerate(text))):
        raise ValueError("text is empty, so there is nothing to explain.")
    return texts


def _documents(model: Any, texts: list[tuple[Any, Any]], make: Callable[[Any], Document]) -> list[Document]:
    """Every text is checked before any is paid for."""
    documents = []
    for label, text in texts:
        try:
            documents.append(make(text))
            if isinstance(model, Network):
                model.encode([documents[-1].original])
        except (TypeError, ValueError) as error:
            if len(texts) == 1:
                raise
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"In text {label!r} of the data set: {error}") from None
    return documents


def _document(model: Any, text: Any, unit: Any, mask: str | None, roles: str | Sequence[str]) -> Document:
    document: Document
    if isinstance(model, Network) and (unit is model.tokenizer or (isinstance(unit, str) and unit == "token")):
        document = TokenDocument(text, mask, roles, model)
    else:
        document = Document(text, unit, mask, roles)
    is_pair, is_local = isinstance(document.given, tuple), isinstance(model, Network)
    if is_local and model.extracts and not is_pair:
        raise ValueError("This model answers a question from a context. Pass text=(question, context).")
    takes_pairs = model.extracts or (model.classifies and not model.settings.zero_shot) if is_local else callable(model)
    if is_pair and not takes_pairs:
        raise ValueError(
            "text is a tuple, which is one pair, and this model reads one text. For two texts, pass a list."
        )
    return document


def _generates(model: Any) -> bool:
    return not model.classifies if isinstance(model, Network) else isinstance(model, Endpoint)


def _classifier(model: Any, scale: str | None, output: Any, batch_size: int | None) -> Responder:
    if not isinstance(model, Network):
        return ScoringFunction(model, scale, batch_size)
    return ZeroShot(model, scale, output) if model.settings.zero_shot else Classifier(model, scale)


def _generator(model: Any) -> Generator | None:
    """None for a function that returns answers."""
    if not _generates(model) and not callable(model):
        raise ValueError(
            "`target`, `contrast`, `answer_unit` and `score` are for models that answer. For a classifier, pick a "
            "class with `output`."
        )
    if isinstance(model, Network):
        return SpanExtractor(model) if model.extracts else LanguageModel(model)
    return model if isinstance(model, Endpoint) else None


def _scoring(
    generator: Generator | None,
    target: Any,
    contrast: str | None,
    answer_unit: str | None,
    score: Any,
    unanswered: float | None,
    max_new_tokens: int | None,
) -> tuple[Scoring, str]:
    """Also the name of the scale."""
    several = isinstance(target, list | tuple | np.ndarray) and len(target) > 0
    targets = tuple(target) if several else () if target is None else (target,)
    for name, answers in (("target", targets), ("contrast", () if contrast is None else (contrast,))):
        for answer in answers:
            if not (isinstance(answer, str) and answer.strip()):
                raise ValueError(f"{name}={answer!r} is not an answer. Pass its text, or leave it out.")
    if unanswered is not None:
        check_number("unanswered", unanswered, "a finite payoff, such as 0", -math.inf, math.inf)
    if score is None:
        score = "logprob" if answer_unit is not None else generator.default_score if generator else "tfidf"
    if answer_unit not in (None, "token", "word", "sentence"):
        raise ValueError(f"answer_unit={answer_unit!r} is unknown. Use 'token', 'word' or 'sentence'.")
    if answer_unit and score != "logprob":
        raise ValueError("answer_unit needs score='logprob', the one score that is a sum over the answer's parts.")
    if answer_unit and (several or contrast is not None):
        raise ValueError("answer_unit cuts up one answer, so it cannot go with several targets or with a contrast.")
    if isinstance(score, str) and score in _LIKELIHOODS:
        if not generator or score != generator.likelihood_score:
            kind = "a language model" if score == "logprob" else "a model that picks its answer out of a context"
            raise ValueError(f"score={score!r} needs {kind}. A function can return such numbers as its scores.")
        generator.likelihood([Target(answer) for answer in targets or ["any"]])  # refuses before anything is paid
        compare, scale = None, _LIKELIHOODS[score]
    else:
        compare, scale = similarity(score)
    length = None if max_new_tokens is None else check_count("max_new_tokens", max_new_tokens)
    return Scoring(
        generator, tuple(map(str, targets)), several, contrast, answer_unit, compare, unanswered, length
    ), scale


# Running


def _run(scorer: Scorer, output: Any, options: Options) -> list[Result]:
    """Each text has a run of its own, which is the same as if the text were alone."""
    # The archive is the scorer's: it keeps responses by prompt, and not payoffs by coalition.
    options = replace(options, archive=None, batch_size=max(scorer.responder.step, options.batch_size or 0))
    plans = [_plan(scorer, document.names, options) for document in scorer.documents]
    positions = range(len(scorer.documents))
    if options.workers != 1:
        scorer.prepare(positions)  # or each worker would ask for an answer of its own to explain
    pay, options = on_workers(scorer, options)
    clock, results, outcomes = Clock(options.deadline), list[Result](), list[Outcome]()
    usual: Outputs | None = None
    with Progress(options.progress, len(positions)) as progress:
        for start in positions[::_TEXTS_AT_ONCE]:
            games = [TextGame(scorer, at, output, options.noisy) for at in positions[start : start + _TEXTS_AT_ONCE]]
            loops = [_loop(game.document.names, plans[game.position], options, clock) for game in games]
            if any(outcome.interrupted for outcome in outcomes[-_TEXTS_AT_ONCE:]):
                found = [loop.snapshot("interrupted") for loop in loops]
            else:
                found = drive_together(loops, partial(_call, games, scorer, pay), progress)
            usual = usual or games[0].outputs
            results += map(partial(_result, usual=usual), games, loops, found)
            outcomes += found
            progress.advance(len(games))
    warn_if_short(_as_rows(outcomes, options), options)
    return results


def _plan(scorer: Scorer, names: list[str], options: Options) -> Plan:
    # With noisy=True, the answer that is explained takes a prompt that the loop does not ask for.
    scoring = scorer.scoring
    aside = int(bool(options.noisy and scoring and scoring.similarity and not scoring.targets))
    budget = options.budget and max(options.budget - aside, 1)
    cap = default_cap(len(names)) - 2 - aside  # the loop adds the whole and the empty text
    plan = Plan.of(replace(options, budget=budget, default_cap=cap), names, None)
    if scorer.responder.is_cheap and _suits_kernel(plan):
        plan = Plan(replace(plan.options, default_cap=_CHEAP_CAP * cap), plan.estimand, Kernel())
    _loop(names, plan, options, Clock(None))  # refuses a budget that is too small
    load_code(plan)
    return plan


def _suits_kernel(plan: Plan) -> bool:
    """For a cheap model. KernelSHAP takes about twice the surrogate's evaluations, and a tenth of its time."""
    is_rationed = plan.options.budget is not None or plan.options.budget_fraction is not None
    return plan.automatic and plan.index.name == "shapley" and not (plan.estimand.pairs or is_rationed)


def _loop(names: list[str], plan: Plan, options: Options, clock: Clock) -> BlockLoop:
    """The loop never calls this game's function: `_call` answers its batches. Every run has the same deadline."""
    return BlockLoop(FunctionGame(np.asarray, names, options.batch_size), plan, copy(clock))


def _call(
    games: list[TextGame], scorer: Scorer, pay: Callable[[Any], Floats], batches: dict[int, Batch]
) -> list[Floats]:
    asked = [
        (games[at], unpack(batch.coalitions, len(games[at].document.names)), batch.is_repeat)
        for at, batch in batches.items()
    ]
    return play_together(asked, scorer, pay)


def _result(game: TextGame, loop: BlockLoop, outcome: Outcome, usual: Outputs | None) -> Result:
    """A text that the run did not reach has the `usual` outputs, with values that are NaN."""
    outputs = game.outputs or usual
    document, payoffs = game.document, game.scorer.payoffs.get(game.position)
    if outputs and len(outputs.names) != outcome.values.shape[2]:
        blank = Outcome.blank(1, loop.plan.estimand, len(outputs.names), loop.goal)
        outcome = replace(blank, stop_reason=outcome.stop_reason)
    result = game_result(outcome, loop.plan, document.names)
    if outputs:
        result = replace(with_output_axis(result) if outputs.several else result, output_names=outputs.names)
        result = _with_probabilities(result, game.scorer.responder, document, outputs)
    answer = payoffs.answer if payoffs else None
    return replace(result, n_evals=game.n_evals, text=document.text, spans=document.spans, answer=answer)


def _with_probabilities(result: Result, responder: Responder, document: Document, outputs: Outputs) -> Result:
    assert outputs.chosen is not None
    probability, link = responder.probabilities(document.original, np.atleast_1d(result.prediction), outputs.chosen)
    if probability is not None and not outputs.several:
        probability = probability[0]
    # A network names its outputs even where they are amounts.
    has_classes = responder.classes == outputs.labels and (link or isinstance(responder, ScoringFunction))
    return replace(result, classes=outputs.labels if has_classes else None, probability=probability, link=link)


def _as_rows(outcomes: list[Outcome], options: Options) -> Outcome:
    """What a warning needs of each text's run, as the rows of one."""
    rows = Outcome.blank(len(outcomes), Estimand.of(["any"], "shapley"), 1, options.goal)
    for row, outcome in enumerate(outcomes):
        rows.values[row], rows.standard_error[row] = outcome.values[0, 0, 0], outcome.standard_error.max()
        rows.stop_reason[row], rows.history[row] = outcome.stop_reason[0], outcome.history[0]
    return rows
