"""The entry: what each command takes, and how warnings and errors are shown.

A command's own module is imported only when it runs, so that `--help` is quick.
"""

import gc
import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click
from click import Argument, Option

from shapband import __version__
from shapband.support.terminal import plain


def _option(form: str, help: str, type: Any = str, **more: Any) -> Option:
    """`form` is the option as its help shows it, such as `--rows START:STOP`."""
    names = [word for word in form.split() if word.startswith("--")]
    metavar = None if form.endswith(names[-1]) else form.split()[-1]
    return Option(names, metavar=metavar, help=help, type=type, show_default="default" in more, **more)


def _repeated(form: str, help: str) -> Option:
    return _option(form, f"{help} Repeatable.", multiple=True)


def _switch(form: str, help: str, default: bool | None = False) -> Option:
    return Option([form], help=help, is_flag=True, default=default)


_OUTPUT = [
    _option("--out FILE", "Write a .csv, .parquet, .json, .jsonl, .html report, or .shapband for shapband.load.", Path),
    _option("--title", "The heading of an .html report."),
    _repeated("--class-names A,B", "Names for the classes or outputs: all of them in order, or LABEL=NAME for some."),
    _switch("--every-row", "With --top-k, give a row that has no reasons a line in --out too."),
    _repeated("--output LABEL", "The output to explain: a label, position, predicted or all."),
    _option("--scale", "prediction, margin, or for an isolation forest path_length."),
]
_RUN = [
    _option(
        "--method",
        "auto, exact, permutation, montecarlo, marginal_contributions, complementary, neyman, kernel, surrogate, "
        "sparse, tree, linear, quadrature, sum or margin_walk.",
        default="auto",
    ),
    _repeated("--setting NAME=VALUE", "A setting of the method, such as variance=symmetric."),
    _option("--index", "shapley, banzhaf, or one weight per coalition size, such as 0.5,0.3,0.2.", default="shapley"),
    _option(
        "--interactions [A,B]",
        "Also give pairs: all of them if no value follows, one player's, or the pair A,B. Repeatable.",
        multiple=True,
        is_flag=False,
        flag_value="all",
    ),
    _option("--pair-index", "The pairs' index: shapley, faithful, taylor or banzhaf. By default, that of --index."),
    _option("--rtol", "Goal: half-widths within this share of the largest value.", float),
    _option("--atol", "Goal: half-widths within this much, added to --rtol's share.", float),
    _option("--top-k K", "Goal: settle the strongest K, and give only those.", int),
    _option("--direction", "What --top-k ranks: absolute, positive or negative values.", default="absolute"),
    _option("--tie-tol", "Gaps under this share of the largest value may be called ties.", float, default=0.05),
    _option("--budget", "Cap on the model's evaluations for each row or text.", int),
    _option("--budget-fraction", "The same cap, as a share of all coalitions.", float),
    _option("--deadline", "Cap in seconds on the explaining, once the files are read.", float),
    _option("--confidence", "Level of every interval and ranking.", float, default=0.95),
    _switch("--noisy/--no-noisy", "Whether the model answers one input differently. By default, found out.", None),
    _option("--rng --seed", "The random seed.", int, default=0),
    _option("--batch-size", "The most that one call of the model receives.", int),
    _option("--workers", "Number of processes.", int, default=1),
    _option("--scheduler ADDRESS", "Run on the Dask cluster with this scheduler."),
    _option("--archive FILE", "A file that keeps every evaluation, so that none is paid twice.", Path),
    _switch("--progress/--no-progress", "Show a bar. By default, for long runs in a terminal.", None),
]
_FILES = [
    _option("--header LINE", "The header's line in a table, or 0 for none.", int),
    _option("--sheet", "The sheet of a workbook."),
    _option("--encoding", "Of text files.", default="utf-8"),
]

EXPLAIN = [
    Argument(["model"]),
    Argument(["data"], type=Path),
    _option("--background FILE", "The rows to compare with. By default, all of DATA.", Path),
    _option("--baseline NUMBER", "Compare with one row that has this number in every column, such as 0.", float),
    _option("--rows START:STOP", "The rows of DATA to explain, from 0."),
    _option("--id COLUMN", "The column that names each row."),
    *_OUTPUT,
    _option("--target COLUMN", "The column that names each row's own output to explain, such as its true class."),
    _repeated("--groups --group NAME=A,B", "Columns that move together."),
    _repeated("--fixed A,B", "Columns that keep the row's value and get no credit."),
    _option("--offset COLUMN", "A column of DATA that is added on the margin, such as the log of an exposure."),
    _option("--imputation", "marginal, regression, gaussian, copula or tree_path."),
    _option("--by COLUMN", "The cohorts that an .html report compares."),
    _option("--summarize N", "Reduce the background to N weighted rows.", int),
    *_RUN,
    _switch("--pilot", "Only print what the job would cost."),
    _repeated("--columns A,B", "The model's inputs, in its order. With --header 0, it names the columns."),
    _repeated("--drop A,B", "Columns that are not inputs, such as the target."),
    _repeated("--type COLUMN=TYPE", "number, text, category, boolean, date, or a date's form."),
    _repeated("--missing TEXT", "What marks a missing cell, such as ?."),
    _option("--decimal MARK", "The decimal mark, where a file leaves doubt."),
    *_FILES,
    _repeated("--trust TYPE", "Let a skops file use this type."),
    _switch("--trust-pickle", "Load a pickle, which can run any code."),
]
_NOT_FOR_LOSS = ("pilot", "imputation", "class_names", "setting", "interactions", "pair_index")
_OWN_IN_LOSS = ("target", "method", "budget")
LOSS = [
    *EXPLAIN[:2],
    _option(
        "--target COLUMN", "The true classes or amounts. Repeatable, for several outputs.", multiple=True, required=True
    ),
    _option("--loss", "squared_error, absolute_error, log_loss, brier, poisson, or a function as file.py:name."),
    _option("--weights COLUMN", "Each row's weight, such as its exposure."),
    _switch("--per-row", "Explain each row's own loss."),
    _switch("--population/--no-population", "Whether intervals treat the rows as a sample (the default).", True),
    _option("--method", "auto, exact or permutation.", default="auto"),
    _option("--budget", "Cap on all the model's evaluations, or with --per-row on those for each row.", int),
    *(option for option in EXPLAIN[2:] if option.name not in (*_NOT_FOR_LOSS, *_OWN_IN_LOSS)),
]
TEXT = [
    Argument(["model"]),
    Argument(["text"], required=False),
    _option("--file FILE", "A file that holds the text.", Path),
    _option("--messages FILE", "A JSON file that holds a list of chat messages.", Path),
    _option("--pair TEXT", "The second text of a pair, as rerankers take, or the context for a question."),
    _option("--texts FILE", "A data set: a text on each line, a JSON list, JSON Lines, or a table.", Path),
    _repeated("--column NAME", "The column of --texts that holds the texts. Name two for pairs."),
    _option("--id COLUMN", "The column of --texts that names each text."),
    *_FILES,
    *_OUTPUT,
    _option("--unit", "The players: word (the default), token or sentence."),
    _repeated("--span TEXT", "Make this part of the text a player."),
    _repeated("--roles A,B", "Whose messages are explained. By default, user."),
    _option("--mask", "What stands in for an absent player. By default, nothing."),
    _repeated("--target TEXT", "An answer to score. By default, the model's own."),
    _option("--contrast TEXT", "Another answer, whose score is subtracted from the target's."),
    _option("--answer-unit", "Explain each token, word or sentence of the answer."),
    _option("--score", "logprob, tfidf, embedding, or a function as file.py:name."),
    _option("--max-new-tokens", "The longest answer that a generator may give. By default, 64.", int),
    _switch("--template/--no-template", "Give TEXT to a local chat model as a user's message (the default).", True),
    _option("--unanswered", "The score of a refusal, which is otherwise an error.", float),
    _option("--endpoint URL", "An OpenAI-compatible server. Its key is read from OPENAI_API_KEY."),
    _repeated("--request NAME=VALUE", "A field of each request to the endpoint, like seed=7."),
    _option("--concurrency", "The most requests to the endpoint at once.", int, default=4),
    _switch("--chat/--no-chat", "Use the endpoint's chat completions (the default), or its plain ones.", True),
    *_RUN,
]
LOOKUP = [Argument(["file"], type=Path), Argument(["id"]), _switch("--json", "Print JSON.")]
DEMO = [_option("--out FILE", "Where to write the report. By default, report.html.", Path)]


INTERRUPTED = 130
_OBJECTS_BETWEEN_COLLECTIONS = 100_000
"""At Python's default, a short run spends much of its time searching the imported libraries for garbage."""


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__, message="shapband %(version)s")
def app() -> None:
    """Which inputs drove a model's output, and how sure is that?"""


def _add(name: str, params: Sequence[click.Parameter], summary: str, arguments: str = "") -> None:
    def run(**given: Any) -> None:
        try:
            import_module(f"shapband.cli.{name}").run(SimpleNamespace(**given))
        except KeyboardInterrupt:
            sys.exit(INTERRUPTED)

    app.command(name, params=list(params), help=f"{summary}\n\n{arguments}", short_help=summary)(run)


_add(
    "explain",
    EXPLAIN,
    "Explain a model's predictions for the rows of a table.",
    "MODEL is a skops, XGBoost, LightGBM, CatBoost or ONNX file, or file.py:name. "
    "DATA is a CSV, TSV, Excel, Parquet or JSON Lines file.",
)
_add(
    "loss",
    LOSS,
    "Find which features a model's accuracy rests on.",
    "MODEL and DATA are as for explain, and DATA also holds the target.",
)
_add(
    "text",
    TEXT,
    "Explain a text classifier's or a language model's response to a text, or to each of many.",
    "MODEL is a transformers model's name or folder, file.py:name, or a model at --endpoint.",
)
_add(
    "lookup",
    LOOKUP,
    "Print one row's stored answer, without the model.",
    "FILE is a Parquet file written by explain --out. ID is the row's id, or its position if there was no --id.",
)
_add("demo", DEMO, "Fit a model on real data, explain it, and write a report.")


def main(arguments: Sequence[str] | None = None) -> None:
    said: set[str] = set()

    def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
        if (text := _line(message)) not in said:
            from tqdm import tqdm

            said.add(text)
            tqdm.write(f"Warning: {text}", file=sys.stderr)

    if arguments is None:  # The process is the command's own.
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = show_warning
        try:
            app(arguments, prog_name="shapband")
        except Exception as error:
            if os.environ.get("SHAPBAND_TRACEBACK"):
                raise
            print(f"Error: {_describe(error)}", file=sys.stderr)
            sys.exit(1)


def _line(message: object) -> str:
    return plain(" ".join(line.strip() for line in str(message).split("\n") if line.strip()))


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return _line(f"{error.filename}: {error.strerror}.")
    speaks_for_itself = isinstance(error, ValueError | TypeError | ImportError | OSError)
    text = str(error) if speaks_for_itself else f"{type(error).__name__}: {error}"
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__") == "shapband_user_model":
            text = f"{Path(frame.f_code.co_filename).name}, line {line}: {text}"
            break
    return _line("\n".join([text, *getattr(error, "__notes__", ())]))
