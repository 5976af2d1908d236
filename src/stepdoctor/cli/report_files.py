"""The files that a run writes its report to."""

import functools
import os
import threading
from collections.abc import Callable
from pathlib import Path

from stepdoctor.findings import Report
from stepdoctor.render.json_file import replace_file, write_json
from stepdoctor.rules import all_rules

Writer = Callable[[Report, Path], None]


class ReportFiles:
    """Paths are checked and made absolute at once: the script may change directory."""

    def __init__(self, names: dict[str, str | None], rank: int, script: str) -> None:
        self._names = {
            kind: name and os.path.abspath(os.path.expanduser(name)) for kind, name in names.items()
        }
        self._writers: dict[Path, Writer] = {}
        self._failing: set[Path] = set()
        self._lock = threading.RLock()
        for kind, name in names.items():
            if name is None:
                continue
            path = _checked(name, rank, script)
            if path in self._writers:
                raise ValueError(f"cannot write two kinds of report to {name}")
            self._writers[path] = _writer(kind)

    def of_rank(self, rank: int) -> "ReportFiles":
        return ReportFiles(self._names, rank, script="")

    def __reduce__(self) -> tuple[object, ...]:
        """A worker gets the names, and checks them when it knows its rank."""
        return ReportFiles, ({}, 0, ""), {"_names": self._names}

    def save(self, report: Report, *, json_only: bool = False) -> list[str]:
        """Write the files. Never raises: returns a line for each one that has begun to fail."""
        problems = []
        with self._lock:
            for path, write in self._writers.items():
                if json_only and write is not write_json:
                    continue
                try:
                    # Scripts clear their output folder as they start.
                    path.parent.mkdir(parents=True, exist_ok=True)
                    write(report, path)
                    self._failing.discard(path)
                except Exception as error:
                    if path not in self._failing:
                        problems.append(f"could not write {path}: {error}")
                    self._failing.add(path)
        return problems


def check_writable_folder(name: str) -> Path:
    """The absolute path of a folder that exists, or can be made when it is needed."""
    folder = Path(os.path.abspath(os.path.expanduser(name)))
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if problem := _folder_problem(nearest):
        raise ValueError(f"cannot write to {name}: {problem}")
    return folder


def _checked(name: str, rank: int, script: str) -> Path:
    given = Path(os.path.expanduser(name))
    problem = _file_problem(given, script)
    if rank and not problem:
        given = given.with_name(f"{given.stem}.rank{rank}{given.suffix}")
        problem = _file_problem(given, script)
    if problem:
        raise ValueError(f"cannot write the report to {name}: {problem}")
    return Path(os.path.realpath(given))


def _file_problem(path: Path, script: str) -> str | None:
    if os.path.isdir(path):
        return "it is a folder"
    if os.path.exists(path):
        if not os.path.isfile(path):
            return "it is not a regular file"
        if os.path.exists(script) and os.path.samefile(path, script):
            return "it would overwrite the script"
        # As in `run --json train.py config.yaml`, where the report's name was forgotten.
        if path.suffix in (".py", ".ipynb"):
            return "it would overwrite source code"
        if not os.access(path, os.W_OK):
            return "it is read-only"
    return _folder_problem(Path(os.path.realpath(path)).parent)


def _folder_problem(folder: Path) -> str | None:
    # Permissions don't tell the whole truth, to root or on a network disk, so try it.
    probe = folder / f".stepdoctor-{os.getpid()}.tmp"
    try:
        probe.touch()
        probe.unlink()
    except OSError as error:
        return f"{folder}: {error.strerror}"
    return None


def _writer(kind: str) -> Writer:
    """Imports the renderer now, before the script's folder can shadow what it needs."""
    if kind == "json":
        return write_json
    render: Callable[[Report], str]
    if kind == "html":
        from stepdoctor.render.html import render_html

        render = render_html
    else:
        from stepdoctor.render.sarif import render_sarif

        docs = {name: rule.doc for name, rule in all_rules().items()}
        render = functools.partial(render_sarif, rule_docs=docs)
    return lambda report, path: replace_file(path, render(report))
