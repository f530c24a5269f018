"""transformers models in this process. Torch and transformers are imported on first use."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from shapband.adapters.identity import fingerprint
from shapband.adapters.responders import Deliver, Prompt, Responder, contents, quoted, with_contents
from shapband.adapters.torch import evaluation_mode
from shapband.adapters.transformers.pipelines import PipelineSettings, settings_of
from shapband.support.checks import is_a
from shapband.support.rounding import ROUNDING
from shapband.support.storage import digest

Tokens = list[int]
_MARKER = "\U0010fffd"
"""A private-use character, which shows where a chat template puts a message."""
KINDS = "a sequence classifier, a model for question answering, or a causal or sequence-to-sequence language model"


class Encoded(NamedTuple):
    """A prompt's tokens. Only a pair has the further fields."""

    ids: Tokens
    segments: list[int] | None = None
    """Which text of the pair each token comes from, 0 or 1. It is -1 for a token that the tokenizer added."""
    types: list[int] | None = None
    """The token types, for a model that reads them."""

    @classmethod
    def of(cls, encoding: Any, at: int, is_pair: bool) -> "Encoded":
        """From a tokenizer's output for a batch."""
        if not is_pair:
            return cls(encoding["input_ids"][at])
        segments = [-1 if segment is None else segment for segment in encoding.sequence_ids(at)]
        types = encoding["token_type_ids"][at] if "token_type_ids" in encoding else None
        return cls(encoding["input_ids"][at], segments, types)

    def spliced(self, changes: dict[int, Tokens]) -> "Encoded":
        """With the tokens at some positions each replaced by any number of others, of the same segment and type."""
        pieces = [changes.get(at, [id]) for at, id in enumerate(self.ids)]
        segments, types = (
            field and [kind for kind, piece in zip(field, pieces, strict=True) for _ in piece] for field in self[1:]
        )
        return Encoded([id for piece in pieces for id in piece], segments, types)


def transformers() -> Any:
    try:
        import torch  # noqa: F401
        import transformers
    except ImportError:
        raise ImportError(
            'This model needs transformers and PyTorch, which come with the text extra: run pip install ".[text]" in '
            "shapband's folder."
        ) from None
    return transformers


def load(name: str | os.PathLike[str], kind: str | None = None) -> tuple[Any, Any]:
    """A model and its tokenizer from the Hugging Face hub or a folder. Code that comes with a model is never run."""
    library, name = transformers(), os.fspath(name)
    import torch

    try:
        config = library.AutoConfig.from_pretrained(name, trust_remote_code=False)
        built = (config.architectures or ["unknown"])[0]
        if kind is None and built.endswith(("ForSequenceClassification", "ForQuestionAnswering")):
            kind = "AutoModel" + built[built.rindex("For") :]
        elif kind is None and built.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "MTModel")):
            kind = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
        elif kind is None:
            raise ValueError(f"it is a {built}, and not {KINDS}")
        # Half precision is slow on a CPU, and its rounding would pass for an effect of the words.
        device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", torch.float32)
        model = getattr(library, kind).from_pretrained(name, dtype=dtype, trust_remote_code=False).to(device)
        return model, library.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"model={name!r} could not be loaded: {error}. Name a hub model or a saved folder.") from error


def as_network(model: Any, batch_size: int | None, template: bool) -> "Network | None":
    """From a name, a model, a `(model, tokenizer)` pair or a pipeline. None for any other kind of model."""
    if is_a(model, "transformers.pipelines.base", "Pipeline"):
        return Network(model.model, model.tokenizer, batch_size, template, settings_of(model))
    is_network = is_a(model, "transformers.modeling_utils", "PreTrainedModel")
    if is_network or isinstance(model, str | os.PathLike | tuple | list):
        return Network(*_as_pair(model), batch_size, template)
    return None


def _as_pair(model: Any) -> tuple[Any, Any]:
    """The network and tokenizer in a name, a pair or a model."""
    if isinstance(model, str | os.PathLike):
        return load(model)
    if isinstance(model, tuple | list):
        if len(model) != 2 or not is_a(model[0], "transformers.modeling_utils", "PreTrainedModel"):
            raise TypeError("model is a sequence, but not a transformers (model, tokenizer) pair.")
        return model[0], model[1]
    if not model.name_or_path:
        raise ValueError("model does not say where its tokenizer is. Pass the pair (model, tokenizer).")
    return model, transformers().AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=False)


def tokenized(text: str | tuple[str, str], tokenizer: Any, add_special_tokens: bool) -> Any:
    """A whole text's tokens with their places, as a batch of one."""
    if not tokenizer.is_fast:
        raise ValueError("unit='token' needs a fast tokenizer, which knows each token's place. Use unit='word'.")
    settings = {"return_offsets_mapping": True, "return_special_tokens_mask": True, "verbose": False}
    return tokenizer([text], add_special_tokens=add_special_tokens, truncation=False, **settings)


class Network:
    """Tokenizes prompts and runs them in batches of like length, on the model's own device."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        batch_size: int | None,
        template: bool = True,
        settings: PipelineSettings | None = None,
    ) -> None:
        self.model, self.tokenizer, self.batch_size = model, tokenizer, batch_size
        self.settings = settings or PipelineSettings()
        self.template = template and bool(tokenizer.chat_template) and model.can_generate()
        config = model.config.get_text_config()
        limits = getattr(config, "max_position_embeddings", None), tokenizer.model_max_length
        self.context = min(limit for limit in (*limits, 2**62) if limit and limit > 0)
        self.pad = next((id for id in (tokenizer.pad_token_id, tokenizer.eos_token_id) if id is not None), 0)
        self.start = self.pad if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        """With no token at all there is nothing to continue, so an empty prompt is the start of a document."""

    @property
    def classifies(self) -> bool:
        return type(self.model).__name__.endswith("ForSequenceClassification")

    @property
    def extracts(self) -> bool:
        return type(self.model).__name__.endswith("ForQuestionAnswering")

    @cached_property
    def identity(self) -> list[Any]:
        vocabulary = digest([sorted(self.tokenizer.get_vocab().items()), self.tokenizer.chat_template])
        inputs = self.settings.prefix, self.settings.tokenizing, self.settings.templating
        return [fingerprint(self.model), vocabulary, self.template, *(inputs if any(inputs) else ())]

    def opens_answer(self, prompt: Prompt) -> bool:
        """Whether a chat template follows the prompt with the start of a new message."""
        is_chat = self.template or isinstance(prompt, list)
        return is_chat and self.model.can_generate() and not self.settings.templating.get("continue_final_message")

    def render(self, prompt: Any) -> tuple[Any, bool]:
        """The string or pair that the tokenizer gets, and whether it is to add its special tokens."""
        if isinstance(prompt, tuple):
            return prompt, self.settings.tokenizing.get("add_special_tokens", True)
        if isinstance(prompt, str) and not self.template:
            text, start = self.settings.prefix + prompt, self.tokenizer.bos_token
            # A chat template that the user has rendered brings its own first token.
            rendered = bool(start and self.model.can_generate() and text.startswith(start))
            return text, self.settings.tokenizing.get("add_special_tokens", not rendered)
        if not self.tokenizer.chat_template:
            raise ValueError("text is a chat, and this model's tokenizer has no chat template. Pass a string.")
        chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        settings = {"tokenize": False, "add_generation_prompt": self.opens_answer(chat), **self.settings.templating}
        return self.tokenizer.apply_chat_template(chat, **settings), False

    def start_of(self, prompt: Any, message: int) -> int:
        """Where a message starts in the rendered prompt, as if the template had not stripped it."""
        content = contents(prompt)[message]
        lead = len(content) - len(content.lstrip())
        marked = with_contents(prompt, {message: content[:lead] + _MARKER + content[lead:]})
        place = self.render(marked)[0].find(_MARKER)
        if place < 0 or not self.render(prompt)[0].startswith(content.strip(), place):
            raise ValueError(
                "The model's chat template rewrites or drops a message that is to be explained, so its tokens cannot "
                "be placed in the text. Use unit='word'."
            )
        return place - lead

    def truncated(self, encoded: Encoded, added: list[int]) -> Encoded:
        """As a pipeline's settings would have the tokenizer cut it. The tokens that it `added` are kept."""
        settings, tokenizer = self.settings.tokenizing, self.tokenizer
        truncation = settings.get("truncation")
        cuts = "max_length" in settings if truncation is None else truncation not in (False, "do_not_truncate")
        excess = max(len(added) - (settings.get("max_length") or tokenizer.model_max_length), 0) if cuts else 0
        if excess and encoded.segments:
            raise ValueError("text is a pair that the pipeline would truncate. Shorten it, or use unit='word'.")
        own = [at for at, is_added in enumerate(added) if not is_added]
        return encoded.spliced({at: [] for at in (own if tokenizer.truncation_side == "left" else own[::-1])[:excess]})

    def tokenize(self, texts: list[Any], **settings: Any) -> Any:
        """Strings or pairs, under the pipeline's settings."""
        return self.tokenizer(texts, **{"verbose": False, **self.settings.tokenizing, **settings})

    def encode(self, prompts: Sequence[Prompt], reserved: int = 0) -> list[Encoded]:
        """`reserved` is the room that an answer needs in the same context."""
        found = {at: Encoded(**prompt) for at, prompt in enumerate(prompts) if isinstance(prompt, dict)}
        alike: dict[tuple[bool, bool], dict[int, Any]] = {}
        for at, prompt in enumerate(prompts):
            if at not in found:
                text, add_special_tokens = self.render(prompt)
                alike.setdefault((add_special_tokens, isinstance(text, tuple)), {})[at] = text
        for (add_special_tokens, is_pair), texts in alike.items():
            encoding = self.tokenize(list(texts.values()), add_special_tokens=add_special_tokens)
            found |= {at: Encoded.of(encoding, line, is_pair) for line, at in enumerate(texts)}
        lengths = [len(found[at].ids) for at in range(len(prompts))]
        if (longest := max(lengths)) + reserved > self.context:
            answer = f" and its answer {reserved:,}" if reserved else ""
            raise ValueError(
                f"text is too long: {quoted(prompts[lengths.index(longest)])} takes {longest:,} tokens"
                f"{answer}, and the model's context holds {self.context:,}. Shorten it, or pass a pipeline with "
                "truncation=True."
            )
        return [found[at] if length else Encoded([self.start]) for at, length in enumerate(lengths)]

    def run(
        self, work: Callable[..., Any], inputs: list[Encoded], deliver: Deliver, left: bool = False, **batching: Any
    ) -> None:
        """`work` takes a batch as the model's own keywords. `left` puts the padding before the tokens."""
        import torch

        def padded(rows: list[list[int]], fill: int) -> Any:
            array = np.full((len(rows), len(rows[0])), fill, np.int64)
            for line, row in zip(array, rows, strict=True):
                line[slice(-len(row), None) if left else slice(len(row))] = row
            return torch.from_numpy(array).to(self.model.device)

        with evaluation_mode(self.model), torch.inference_mode():
            for batch in self._batches([len(each.ids) for each in inputs], **batching):
                some = [inputs[at] for at in batch]
                keywords = {
                    "input_ids": padded([each.ids for each in some], self.pad),
                    "attention_mask": padded([[1] * len(each.ids) for each in some], 0),
                }
                if any(each.types for each in some):
                    keywords["token_type_ids"] = padded([each.types or [0] * len(each.ids) for each in some], 0)
                found = work(**keywords)
                deliver(batch, found.cpu().double().numpy() if torch.is_tensor(found) else found)

    def _batches(self, lengths: list[int], most: int | None = None, steps: int = 1) -> Iterator[list[int]]:
        """Longest first. A batch ends when it is full, or when its padding would cost more than another call.

        `steps` is how many calls of the model a batch takes.
        """
        tokens, padding = (2**10, 2**4) if self.model.device.type == "cpu" else (2**14, 2**11)
        batch: list[int] = []
        wasted, left = 0, Counter(lengths)
        for at in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
            width = lengths[batch[0] if batch else at]
            room = min(self.batch_size or tokens * min(steps, 4) // width, most or len(lengths))
            if batch and (len(batch) >= room or wasted + (width - lengths[at]) * left[lengths[at]] > padding * steps):
                yield batch
                batch, wasted, width = [], 0, lengths[at]
            batch.append(at)
            wasted += width - lengths[at]
            left[lengths[at]] -= 1
        yield batch


class Local(Responder):
    """Responds through a network. `question` is what else decides a response."""

    deterministic = True

    def __init__(self, network: Network, *question: Any) -> None:
        self.network, self.model, self.question = network, network.model, question
        self.step = max(self.step, network.batch_size or 0)
        self.rounding = 0.05 if self.model.dtype.itemsize < 4 else 10 * ROUNDING

    @property
    def identity(self) -> list[Any]:
        return [*self.network.identity, *self.question]
