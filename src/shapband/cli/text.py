"""`shapband text`."""

import json
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from shapband.adapters.openai import Endpoint
from shapband.api.explain_text import explain_text
from shapband.cli.keywords import (
    class_names,
    common_keywords,
    items,
    json_or_text,
    output_of,
    pair_keywords,
    pairs,
    workers_of,
)
from shapband.cli.models import load_object, require, split_model
from shapband.cli.tables import ReadOptions, decoding, open_table
from shapband.cli.writing import check_paths, finish
from shapband.result import TextResults
from shapband.support.checks import listed


def run(given: Any) -> None:
    keywords, text = common_keywords(given), _text(given)
    keywords |= pair_keywords(given, _name_or_position)
    if given.span and given.unit:
        raise ValueError("--span names the players, and so does --unit. Give one of them.")
    if given.request and not given.endpoint:
        raise ValueError("--request adds fields to an endpoint's requests, and there is no --endpoint.")
    code = [split_model(spec)[0] for spec in (given.model, given.score) if _is_code(spec)]
    check_paths(given.out, given.archive, [given.file, given.messages, given.texts, *code])
    model = _endpoint(given) if given.endpoint else _loaded(given.model)
    with workers_of(given) as workers:
        result = explain_text(
            model,
            text,
            unit=list(given.span) or given.unit or "word",
            roles=items(given.roles) or ("user",),
            mask=given.mask,
            output=output_of(given.output, getattr(model, "classes_", ())),
            target=list(given.target) if len(given.target) > 1 else next(iter(given.target), None),
            contrast=given.contrast,
            answer_unit=given.answer_unit,
            score=_loaded(given.score),
            max_new_tokens=given.max_new_tokens,
            template=given.template,
            unanswered=given.unanswered,
            workers=workers,
            **keywords,
        )
    if names := class_names(given.class_names):
        several = isinstance(result, TextResults)
        result = TextResults(one.rename_outputs(names) for one in result) if several else result.rename_outputs(names)
    finish(result, given.out, given.every_row, given.title)


def _name_or_position(text: str) -> str | int:
    """The library tries a number as a name first, and then as a position."""
    return int(text) if text.isdecimal() and str(int(text)) == text else text


def _text(given: Any) -> Any:
    if sum(source is not None for source in (given.text, given.file, given.messages, given.texts)) != 1:
        order = " Put TEXT before --interactions, which takes what follows it as a name." * bool(given.interactions)
        raise ValueError(
            f"Give the text in one way: as TEXT, in --file, as chat --messages, or as a data set of --texts.{order}"
        )
    if (given.column or given.id) and not given.texts:
        raise ValueError("--column and --id name columns of --texts, and there is no --texts.")
    if given.pair is not None and (given.messages or given.texts):
        raise ValueError("--pair goes with TEXT or --file. For a data set of pairs, name two columns with --column.")
    options = ReadOptions.of(given)
    if given.texts:
        return _data_set(given.texts, given.column, options)
    if given.messages:
        return _json(_read(given.messages, options), given.messages)
    # The last line's end belongs to the file, and would change a prompt.
    text = _read(given.file, options).removesuffix("\n") if given.file else given.text
    return text if given.pair is None else (text, given.pair)


def _read(path: Path, options: ReadOptions) -> str:
    with decoding(path, options.encoding):
        return path.read_text(options.encoding)


def _json(content: str, source: object) -> Any:
    try:
        return json.loads(content)
    except ValueError as error:
        raise ValueError(f"{source} is not JSON ({error}).") from None


def _data_set(path: Path, columns: Sequence[str], options: ReadOptions) -> Any:
    """A Series of texts, pairs or chats, without those that are blank."""
    import pandas as pd

    is_table = columns or options.id or path.suffix.lower() not in ("", ".txt", ".json", ".jsonl")
    texts, ids = _from_table(path, columns, options) if is_table else (_from_list(path, options), None)
    series = pd.Series(texts, ids, object)
    is_blank = np.array([_is_blank(text) for text in texts], bool)
    if is_blank.all():
        raise ValueError(f"{path} holds no texts.")
    if is_blank.any():
        warnings.warn(f"Blank texts in {path} are left out: {listed(series.index[is_blank].tolist())}.", stacklevel=1)
    return series[~is_blank]


def _is_blank(text: Any) -> bool:
    return all(map(_is_blank, text)) if isinstance(text, tuple) else text is None or not str(text).strip()


def _from_list(path: Path, options: ReadOptions) -> list[Any]:
    content = _read(path, options)
    lines = {number: line for number, line in enumerate(content.split("\n"), 1) if line.strip()}
    if path.suffix.lower() == ".json":
        texts = _json(content, path)
    elif path.suffix.lower() == ".jsonl":
        texts = [_json(line, f"{path}, line {number},") for number, line in lines.items()]
    else:
        texts = list(lines.values())
    if not isinstance(texts, list) or any(isinstance(text, dict) for text in texts):
        raise ValueError(f"{path} holds records, and not a list of texts. Name the field with the texts in --column.")
    return list(map(_with_tuple, texts))


def _from_table(path: Path, columns: Sequence[str], options: ReadOptions) -> tuple[list[Any], list[Any] | None]:
    """The texts and any ids."""
    from shapband.cli.frames import find

    ids = [options.id] if options.id else []
    table = open_table(path, options, [*columns, *ids])
    of_ids = find(ids, table.names, "--id", path)
    of_texts = find(columns, table.names, "--column", path) or sorted({*range(len(table.names))} - {*of_ids})
    if len(of_texts) not in ((1, 2) if columns else (1,)):
        raise ValueError(f"{path} has the columns {listed(table.names)}. Name one in --column, or two for pairs.")
    chunks = list(table.chunks(sorted({*of_texts, *of_ids})))
    cells = [[cell for chunk in chunks for cell in chunk.columns[at].to_pylist()] for at in (*of_texts, *of_ids)]
    texts = list(zip(*cells[:2], strict=True)) if len(of_texts) == 2 else list(map(_with_tuple, cells[0]))
    return texts, [id.strip() if isinstance(id, str) else id for id in cells[-1]] if ids else None


def _with_tuple(text: Any) -> Any:
    """A file has no tuples, so a pair is a list of strings."""
    return tuple(text) if isinstance(text, list) and all(isinstance(each, str) for each in text) else text


def _is_code(spec: str | None) -> bool:
    return spec is not None and (spec.endswith(".py") or ".py:" in spec)


def _loaded(spec: Any) -> Any:
    """The object in a Python file, or else the name as it is."""
    if not _is_code(spec):
        return spec
    path, name = split_model(spec)
    return load_object(path, name or "")


def _endpoint(given: Any) -> Endpoint:
    url = urlsplit(given.endpoint)
    if url.scheme not in ("http", "https") or not url.hostname:
        raise ValueError("--endpoint needs the server's whole URL, such as http://localhost:8000/v1.")
    if url.username or url.password or url.query:
        raise ValueError("--endpoint must not hold a key or a query. Put the key in OPENAI_API_KEY.")
    openai = require("openai", "--endpoint", "text")
    client = openai.OpenAI(
        base_url=given.endpoint,
        # The client insists on a key, though a local server needs none.
        api_key=os.environ.get("OPENAI_API_KEY") or "not-set",
    )
    fields = {name: json_or_text(text) for name, text in pairs(given.request, "--request", "seed=7").items()}
    return Endpoint(client, given.model, concurrency=given.concurrency, chat=given.chat, **fields)
