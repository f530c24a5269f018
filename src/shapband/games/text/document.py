"""A text, a pair of texts or a chat, and the prompt that each coalition leaves of it."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

from shapband.adapters.responders import Prompt, contents, with_contents
from shapband.adapters.transformers import Encoded, Network, tokenized
from shapband.games.text.units import Span, cut, located, token_spans
from shapband.support.arrays import Masks
from shapband.support.checks import listed

MOST_PLAYERS = 2_000
_BETWEEN_MESSAGES = "\n\n"


class Document:
    def __init__(self, text: Any, unit: Any, mask: str | None, roles: str | Sequence[str]) -> None:
        if mask is not None and not isinstance(mask, str):
            raise TypeError(f"mask={mask!r} is not a string. Pass one such as '[MASK]', or None to delete.")
        self.mask = mask or None
        self.given = _checked(text)
        self.original: Prompt = self.given
        """The prompt with every player present."""
        explained = _explained(self.given, roles)
        self.text = _BETWEEN_MESSAGES.join(explained.values())
        """What `spans` point into: the messages of a chat, or the texts of a pair, that are explained."""
        offsets = [0]
        for content in explained.values():
            offsets.append(offsets[-1] + len(content) + len(_BETWEEN_MESSAGES))
        placed = list(zip(offsets, explained.values(), strict=False))
        self.spans = self._cut(dict(zip(explained, placed, strict=True)), unit)
        _check_count(len(self.spans))
        self.names = (
            [str(name) for name in unit] if isinstance(unit, Mapping) else [self.text[a:b] for a, b in self.spans]
        )
        self.passages = {
            message: _Passage(content, [(a - at, b - at) for a, b in self.spans])
            for message, (at, content) in zip(explained, placed, strict=True)
        }
        if sum(passage.n_players for passage in self.passages.values()) < len(self.spans):
            raise ValueError("unit has a span that reaches outside its message. Give each message spans of its own.")

    def _cut(self, placed: dict[int, tuple[int, str]], unit: Any) -> list[Span]:
        """`placed` has the start in `text` and the content of each message that is explained."""
        if isinstance(unit, str) or callable(unit):
            return [(at + a, at + b) for at, content in placed.values() for a, b in cut(content, unit)]
        return located(self.text, unit)

    def players_in(self, prompt: Any) -> list[bool]:
        """A guess, for a prompt that another unit may have cut: a player counts as present if its text is there."""
        left = " ".join(contents(prompt)[at] for at in self.passages)
        return [self.text[start:end] in left for start, end in self.spans]

    def prompts(self, masks: Masks) -> list[Prompt]:
        return [
            with_contents(self.given, {at: passage.render(present, self.mask) for at, passage in self.passages.items()})
            for present in masks.tolist()
        ]


class TokenDocument(Document):
    """A text whose players are a local model's own tokens.

    The prompt is tokenized once, with its template, and a coalition keeps some of those ids. Cutting a token out of the
    string would not do: the rest would be tokenized anew, into tokens that the text never had.
    """

    def __init__(self, text: Any, mask: str | None, roles: str | Sequence[str], network: Network) -> None:
        self.network = network
        super().__init__(text, "token", mask, roles)
        self.mask_ids = tokenized(self.mask, network.tokenizer, False)["input_ids"][0] if self.mask else []
        self.original = self._prompt([True] * len(self.spans))

    def _cut(self, placed: dict[int, tuple[int, str]], unit: Any) -> list[Span]:
        rendered, add_special_tokens = self.network.render(self.given)
        encoding = tokenized(rendered, self.network.tokenizer, add_special_tokens)
        self.encoded = Encoded.of(encoding, 0, isinstance(self.given, tuple))
        self.added: list[int] = encoding["special_tokens_mask"][0]
        """Whether each token was added by the tokenizer."""
        self.positions: list[list[int]] = []
        """Of each player's tokens in `encoded`."""
        spans: list[Span] = []
        for message, (start, content) in placed.items():
            shift = 0 if self.encoded.segments else self.network.start_of(self.given, message)
            segments = self.encoded.segments or [message] * len(self.added)
            offsets = [
                (max(a - shift, 0), max(min(b - shift, len(content)), 0)) if segment == message else (0, 0)
                for (a, b), segment in zip(encoding["offset_mapping"][0], segments, strict=True)
            ]
            for (a, b), positions in token_spans(content, offsets):
                spans.append((start + a, start + b))
                self.positions.append(positions)
        return spans

    def players_in(self, prompt: Any) -> list[bool]:
        left = set(prompt["ids"])
        return [self.encoded.ids[positions[0]] in left for positions in self.positions]

    def prompts(self, masks: Masks) -> list[Prompt]:
        return [self._prompt(present) for present in masks.tolist()]

    def _prompt(self, present: list[bool]) -> Prompt:
        changes: dict[int, list[int]] = {}
        for positions, is_present in zip(self.positions, present, strict=True):
            for at in () if is_present else positions:
                changes[at] = self.mask_ids if at == positions[0] else []
        added = [is_added for at, is_added in enumerate(self.added) for _ in changes.get(at, [at])]
        encoded = self.network.truncated(self.encoded.spliced(changes), added)
        return {name: field for name, field in encoded._asdict().items() if field is not None}


class _Passage:
    """One string, as players and fixed pieces with nothing but white space between them."""

    def __init__(self, text: str, spans: list[Span]) -> None:
        """`spans` lists every player; those outside this text are left out."""
        own = sorted((a, b, player) for player, (a, b) in enumerate(spans) if a >= 0 and b <= len(text))
        self.n_players = len(own)
        places: list[tuple[int, int, int]] = []
        for place in [*own, (len(text), len(text), -1)]:
            start = places[-1][1] if places else 0
            if (gap := text[start : place[0]]).strip():
                places.append((place[0] - len(gap.lstrip()), start + len(gap.rstrip()), -1))
            places.append(place)
        gaps = [text[before[1] : place[0]] for before, place in zip([(0, 0, 0), *places], places, strict=False)]
        self.lead, self.trail, gaps[0] = gaps[0], gaps[-1] if len(gaps) > 1 else "", ""
        self.pieces = [
            (player, text[a:b], gap, gap.count("\n") + bool(gap))
            for (a, b, player), gap in zip(places[:-1], gaps, strict=False)
        ]
        self.words = [piece for _, piece, _, _ in self.pieces]
        self.is_plain = [piece[0] for piece in self.pieces] == list(range(len(spans))) and set(gaps[1:-1]) <= {" "}
        """Whether the pieces are all the players in their order, with single spaces between them."""

    def render(self, present: list[bool], mask: str | None) -> str:
        """Of the gaps around deleted players one is kept, that with the most line breaks."""
        if self.is_plain and mask is None:  # the same, ten times as fast
            return self.lead + " ".join(compress(self.words, present)) + self.trail
        parts: list[str] = []
        kept, weight = "", 0
        for player, piece, gap, gap_weight in self.pieces:
            if gap_weight >= weight:
                kept, weight = gap, gap_weight
            if player >= 0 and not present[player]:
                if mask is None:
                    continue
                piece = mask
            parts.append(kept + piece if parts else piece)
            weight = 0
        return self.lead + "".join(parts) + self.trail


def is_one_text(text: Any) -> bool:
    """Whether this is meant as a string, a pair or a chat, and not as a data set of them."""
    if isinstance(text, str | bytes | Mapping) or not hasattr(text, "__iter__"):
        return True
    is_chat = isinstance(text, list | tuple) and any(isinstance(item, Mapping) for item in text)
    return is_chat or (isinstance(text, tuple) and all(isinstance(item, str) for item in text))


def _checked(text: Any) -> Prompt:
    if isinstance(text, str):
        return str(text)
    if isinstance(text, tuple) and len(text) == 2 and all(isinstance(each, str) for each in text):
        return str(text[0]), str(text[1])
    if not (isinstance(text, list | tuple) and text and all(isinstance(m, Mapping) and "role" in m for m in text)):
        raise TypeError(
            "text must be one string, a tuple of two, or a list of chat messages such as {'role': 'user', 'content': "
            "'Hello'}. For a data set, pass a list of those."
        )
    return [dict(message) for message in text]


def _explained(prompt: Any, roles: str | Sequence[str]) -> dict[int, str]:
    """The contents that hold players, by their position. The roles in a pair are "first" and "second"."""
    if isinstance(prompt, str):
        return {0: prompt}
    roles = [roles] if isinstance(roles, str) else list(roles)
    has = ["first", "second"] if isinstance(prompt, tuple) else [message["role"] for message in prompt]
    if isinstance(prompt, tuple) and "user" in roles:
        roles = has
    explained = {at: content for at, content in enumerate(contents(prompt)) if has[at] in roles}
    if not explained:
        raise ValueError(f"roles={roles} matches no message of text. Choose among {listed(list(dict.fromkeys(has)))}.")
    for at, content in explained.items():
        if not isinstance(content, str):
            raise TypeError(f"The content of text[{at}] is a {type(content).__name__}. Only strings can be explained.")
    return explained


def _check_count(n_players: int) -> None:
    if not n_players:
        raise ValueError("text has no players: it is empty, or `unit` picks nothing from it.")
    if n_players > MOST_PLAYERS:
        raise ValueError(
            f"text has {n_players:,} players, over the limit of {MOST_PLAYERS:,}. Use unit='sentence', or longer spans."
        )
