"""Without mounts, makes Python read other files in place of some, so that the real ones stay as is.

A copy of this file is found as `sitecustomize`, beside the table of stand-ins.
"""

import builtins
import functools
import io
import json
import os
import sys
import tokenize
from contextlib import suppress
from importlib import import_module
from importlib.machinery import SourceFileLoader
from typing import Any

TABLE = "stand_ins.json"


def _install(folder: str) -> None:
    real_open, real_get_code = io.open, SourceFileLoader.get_code
    with real_open(os.path.join(folder, TABLE), "rb") as table:
        stand_ins = json.load(table)

    def stand_in(file: Any) -> Any:
        is_path = isinstance(file, str | bytes | os.PathLike)
        return stand_ins.get(os.path.realpath(os.fsdecode(file))) if is_path else None

    def open_file(file: Any, *args: Any, **kwargs: Any) -> Any:
        return real_open(stand_in(file) or file, *args, **kwargs)

    def get_code(loader: SourceFileLoader, name: str) -> Any:
        if not stand_in(loader.path):
            return real_get_code(loader, name)
        # Never through `__pycache__`, where a later plain run would find the changed code.
        with open_file(loader.path, "rb") as file:
            return loader.source_to_code(file.read(), loader.path)

    # Like the built-in function, a partial does not bind as a method.
    for owner, name in ((builtins, "open"), (io, "open"), (tokenize, "_builtin_open")):
        setattr(owner, name, functools.partial(open_file))
    setattr(SourceFileLoader, "get_code", get_code)  # noqa: B010


if __name__ == "sitecustomize":
    _install(here := os.path.dirname(__file__))
    # The one that this hides must run too.
    sys.path.remove(here)
    this = sys.modules.pop(__name__)
    with suppress(ImportError):
        import_module(__name__)
    sys.modules.setdefault(__name__, this)
