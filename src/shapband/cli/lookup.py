"""`shapband lookup`. It does without pandas, whose import would take longer than all the rest."""

import json
import math
import sys
from collections import defaultdict
from typing import Any

from shapband.api.lookup import NotReached, stored_lines
from shapband.present.wording import INDEX_NAMES
from shapband.support.terminal import clipped, columns, number_format, plain

NOT_REACHED = 3
"""The exit code, so that a script can tell such a row from an unknown one."""


def run(given: Any) -> None:
    path = given.file
    if not path.exists() and path.with_name(path.name + ".unfinished").exists():
        raise ValueError(f"{path} is not finished yet. If its job was stopped, run the same command to carry on.")
    try:
        table, about = stored_lines(path, given.id)
    except KeyError as error:
        raise ValueError(error.args[0]) from None
    except NotReached as error:
        print(plain(error), file=sys.stderr)
        raise SystemExit(NOT_REACHED) from None
    if given.json:
        objects = (json.dumps(_finite(line), ensure_ascii=False) for line in table.to_pylist())
        sys.stdout.buffer.write(("[\n" + ",\n".join(objects) + "\n]\n").encode())
        return
    what = f": {INDEX_NAMES[about['index']]} on the {about['scale']} scale" if about else ""
    print(f"Row {plain(given.id)}{what}")
    if not len(table):
        verb = {"positive": "raises", "negative": "lowers", "absolute": "moves"}[about["direction"]]
        print(
            f"\nNo reasons: the row was explained, and no feature clearly {verb} the {about['scale']}. "
            f"Stopped: {plain(about['stop_reason'])}."
        )
    answers = defaultdict(list)
    for line in table.to_pylist():
        if line["value"] is not None:
            answers[line["output"], line["base_value"], line["prediction"], _is_pair(line)].append(line)
    interval = f"{100 * about['confidence']:g}% interval" if about else "interval"
    for lines in answers.values():
        print(f"\n{_table(lines, interval)}")


def _finite(line: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity."""
    return {name: None if type(cell) is float and not math.isfinite(cell) else cell for name, cell in line.items()}


def _is_pair(line: dict[str, Any]) -> bool:
    return line.get("second_feature") is not None


def _table(lines: list[dict[str, Any]], interval: str) -> str:
    first, form = lines[0], "+" + number_format(max(abs(line["value"]) for line in lines))
    cells = [["rank", "pair" if _is_pair(first) else "feature", "input", "value", interval, "comparable with"]]
    for line in lines if "rank" in first else sorted(lines, key=lambda line: -abs(line["value"])):
        number = "" if line["feature_value"] is None else f"{line['feature_value']:.10g}"
        span = "unknown" if line["low"] is None else f"{line['low']:{form}} to {line['high']:{form}}"
        cells.append(
            [
                str(line.get("rank", "")),
                clipped(line["feature"], 83 if _is_pair(line) else 40),
                clipped(line["feature_text"] or number, 24),
                f"{line['value']:{form}}",
                "exact" if line["standard_error"] == 0 else span,
                clipped(line.get("tied_with") or ""),
            ]
        )
    output = "" if first["output"] == "output" else f"Output {clipped(first['output'])}. "
    if _is_pair(first):
        return f"{output}Interactions, which the values already include.\n{columns(cells, '><<>><')}"
    return (
        f"{output}From a base value of {first['base_value']:.4g} to {first['prediction']:.4g}. "
        f"Stopped: {plain(first['stop_reason'])}.\n{columns(cells, '><<>><')}"
    )
