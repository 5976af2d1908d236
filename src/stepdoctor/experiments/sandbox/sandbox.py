"""The sandbox: finds one that works on this machine, and runs each command in a fresh copy."""

import json
import os
import re
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NoReturn, Self

from stepdoctor.experiments.sandbox import launchers, mounts, stand_ins
from stepdoctor.experiments.sandbox.mounts import Mount
from stepdoctor.experiments.sandbox.process import Outcome, Process

_UNATTENDED = {
    # With no network, trackers would retry for minutes.
    "WANDB_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "MPLBACKEND": "Agg",  # `plt.show()` would wait for a window to be closed.
    "PYTHONIOENCODING": "utf-8",
}
_ADVICE = {
    r"URLError|ConnectionError|name resolution|is unreachable|couldn't connect|(?i:offline)": (
        "the sandbox has no network. Download first, with `stepdoctor run --steps 1 SCRIPT`"
    ),
    r"Read-only file system|cross-device link": (
        "the sandbox refused a write. Have the script write in its own folder, or to a new one"
    ),
}
_ERROR_LENGTH = 2_000  # The end of a traceback, without the warnings that came before it.
_PROBE_S = 20.0  # A sandbox starts in milliseconds, unless a network disk hangs.
_HOW_TO_GET_ONE = (
    "It needs Linux 5.13 or later with user namespaces, and bubblewrap 0.11 or later "
    "(`conda install -c conda-forge bubblewrap`) or util-linux 2.35. In Docker, add "
    "`--privileged`. To go on without one, add --no-sandbox: the script then runs several times, "
    "and overwrites its real files each time."
)


class NoSandbox(Exception):
    """The error for a machine on which no sandbox can be made."""


class Sandbox:
    """A place to run commands. All that they wrote is gone when the `with` block ends."""

    folder: Path
    """The one folder whose files last from run to run, and that the caller sees too."""

    def __init__(self, folders: Iterable[Path] = (), *, is_wanted: bool = True) -> None:
        """`folders` are the scripts'. Unless it `is_wanted`, commands write to the real files."""
        self.is_isolated = is_wanted
        self._given = list(folders)
        self._folders = [Path.cwd(), Path(tempfile.gettempdir()), *self._given]
        self._launcher: launchers.Launcher | None = None
        self._running: set[Process] = set()
        self._is_closed = False
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (getattr(signal, name, None) for name in ("SIGTERM", "SIGHUP")):
                    if number and signal.getsignal(number) == signal.SIG_DFL:
                        stack.callback(signal.signal, number, signal.signal(number, _unwind))
            stack.enter_context(self._find() if self.is_isolated else self._new_root(None))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack, self._lock:
            self._is_closed = True
            for process in list(self._running):
                process.kill()

    def run(
        self,
        argv: Sequence[str],
        *,
        files: Mapping[Path, bytes] | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        poll: Callable[[], object] | None = None,
    ) -> Outcome:
        """Run a command, which sees `files` in place of the real ones and no earlier run's writes.

        `poll` is called ten times a second. The command is cut off once that returns true.
        Several threads may call this at once.
        """
        variables = {**os.environ, **_UNATTENDED, **(env or {})}
        if variables.get("MLFLOW_TRACKING_URI", "").startswith(("http", "databricks")):
            del variables["MLFLOW_TRACKING_URI"]
        with tempfile.TemporaryDirectory(dir=self._root, ignore_cleanup_errors=True) as name:
            layers = Path(name)
            replaced = dict(_written(files or {}, layers))
            if self._launcher:
                variables["HF_HUB_OFFLINE"] = "1"
                plan = mounts.plan(self._folders, layers)
                plan += [Mount("writable", new, real) for real, new in replaced.items()]
                plan.append(Mount("writable", str(self.folder), str(self.folder)))
                if not mounts.is_writable(Path(tempfile.gettempdir()).resolve(), plan):
                    variables["TMPDIR"] = "/dev/shm"
                argv = [*self._launcher(plan), *argv]
            elif replaced:
                shutil.copy(stand_ins.__file__, layers / "sitecustomize.py")
                (layers / stand_ins.TABLE).write_text(json.dumps(replaced))
                searched = filter(None, [name, variables.get("PYTHONPATH")])
                variables["PYTHONPATH"] = os.pathsep.join(searched)
            with self._lock:
                if self._is_closed:
                    raise RuntimeError("the sandbox is closed")
                self._running.add(process := Process(argv, variables))
            try:
                outcome = process.wait(timeout, poll)
            finally:
                self._running.discard(process)
        error = outcome.stderr[-_ERROR_LENGTH:] if self.is_isolated else ""
        advice = (text for sign, text in _ADVICE.items() if re.search(sign, error))
        return replace(outcome, advice=next(advice, ""))

    def _new_root(self, parent: Path | None) -> tempfile.TemporaryDirectory[str]:
        root = tempfile.TemporaryDirectory(None, "stepdoctor-", parent, ignore_cleanup_errors=True)
        self._root = Path(root.name).resolve()
        self.folder = self._root / "shared"
        self.folder.mkdir()
        return root

    def _find(self) -> tempfile.TemporaryDirectory[str]:
        """Try each way to make one: the kernel, the programs and the file systems all vary."""
        if sys.platform != "linux":
            raise NoSandbox(f"this system has no sandbox. {_HOW_TO_GET_ONE}")
        needed, wanted = self._folders, mounts.data_folders([Path.cwd(), *self._given])
        problems: dict[launchers.Launcher, str] = {}
        for parent in _places_for_writes():
            # Some file systems, such as FAT, can't lie beneath an overlay.
            for self._folders in (needed + wanted, needed):
                for self._launcher in (launchers.bubblewrap, launchers.unshare):
                    with ExitStack() as stack:
                        stack.enter_context(root := self._new_root(parent))
                        if not (problem := self._probe()):
                            stack.pop_all()
                            return root
                    problems.setdefault(self._launcher, problem)
        reasons = "; ".join(problems.values())
        raise NoSandbox(f"this machine offers no sandbox ({reasons}). {_HOW_TO_GET_ONE}")

    def _probe(self) -> str:
        try:
            outcome = self.run([sys.executable, "-I", "-S", "-c", ""], timeout=_PROBE_S)
        except OSError as error:
            return f"{error.filename}: {error.strerror}"
        if outcome.status == 0:
            return ""
        return outcome.stderr.strip().rpartition("\n")[2] or "it did not start"


def _places_for_writes() -> list[Path]:
    """Those on a disk first, as checkpoints can be larger than memory."""
    kinds = mounts.file_systems()

    def is_in_memory(place: Path) -> bool:
        return next((kinds[p] for p in (place, *place.parents) if p in kinds), "") == "tmpfs"

    places = (Path(name).resolve() for name in (tempfile.gettempdir(), "/var/tmp", "/dev/shm"))
    return sorted((place for place in places if os.access(place, os.W_OK)), key=is_in_memory)


def _written(files: Mapping[Path, bytes], folder: Path) -> Iterator[tuple[str, str]]:
    for index, (path, content) in enumerate(files.items()):
        (new := folder / f"file{index}").write_bytes(content)
        # `__pycache__` knows a source by its size and its time in whole seconds.
        os.utime(new, (changed := path.stat().st_mtime + 2, changed))
        yield os.path.realpath(path), str(new)


def _unwind(number: int, _: object) -> NoReturn:
    raise SystemExit(128 + number)
