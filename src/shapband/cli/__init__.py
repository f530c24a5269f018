"""The `shapband` command.

`app` parses the command line, and runs `explain`, `loss`, `text`, `lookup` or `demo`. `keywords` turns their shared
options into the library's keywords. The other modules are the steps of `explain`:

1. `models` loads the model's file (with `onnx`). Its adapter says which columns and types it takes.
2. `tables` cuts a file into cells, `columns` decides what they mean, and `frames` joins them into the model's rows.
3. `writing` prints and writes a result. `job` does so part by part, for a long table.
"""

from shapband.cli.app import main

__all__ = ["main"]
