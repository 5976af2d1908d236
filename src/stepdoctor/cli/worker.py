"""The start of a watched worker. Helpers import this too, so it imports little until it must."""

import os
import pickle
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import ModuleType
from typing import TYPE_CHECKING, Any

from stepdoctor.patching.patches import Patches

if TYPE_CHECKING:
    from stepdoctor.cli.run import Run

ORDERS = "STEPDOCTOR_ORDERS"
"""The variable that brings a worker's command the pickled `Run` of its parent."""


def when_group_is_joined(patches: Patches, joined: Callable[[int], None]) -> None:
    """Call `joined` with this process's rank, when it first becomes one of several."""
    pid = os.getpid()
    waiting = [joined]

    def attach(c10d: ModuleType) -> None:
        # Not `init_process_group`, which the script may have imported by name already.
        original = c10d._update_default_pg

        def update(group: Any) -> None:
            original(group)
            if waiting and group is not None and group.size() > 1 and os.getpid() == pid:
                waiting.pop()(group.rank())

        patches.replace(c10d, "_update_default_pg", update)

    patches.when_imported("torch.distributed.distributed_c10d", attach)


@dataclass
class Worker:
    """Stands in for the function that a new process runs."""

    orders: bytes
    function: Callable[..., Any]
    rank: int | None
    """None for a process that may be a mere helper: it is watched once it joins a group."""

    def __call__(self, *args: Any) -> Any:
        runs: list[Run] = []

        def begin(rank: int, *, is_in_group: bool = True) -> None:
            if threading.current_thread() is not threading.main_thread():
                return  # Only the main thread may handle signals.
            _disown_bootstrap()
            runs.append(replace(pickle.loads(self.orders), rank=rank, is_in_group=is_in_group))
            runs[0].begin()

        if self.rank is None:
            when_group_is_joined(Patches(), begin)
        else:
            begin(self.rank, is_in_group=False)
        try:
            result = self.function(*args)
        except BaseException as error:
            for run in runs:
                run.end_of_worker(error)
            if error.__traceback__ and error.__traceback__.tb_frame is sys._getframe():
                error.__traceback__ = error.__traceback__.tb_next
            raise
        for run in runs:
            run.end_of_worker(None)
        return result


def _disown_bootstrap() -> None:
    """A spawned process begins as `python -c`, which would pass for a line of the user's."""
    frame = sys._getframe()
    while frame.f_back:
        frame = frame.f_back
    if frame.f_code.co_filename == "<string>" and frame.f_globals is not vars(
        sys.modules["__main__"]
    ):
        frame.f_globals["__name__"] = "__mp_bootstrap__"


def main() -> None:
    """`python -m stepdoctor.cli.worker (SCRIPT | -m MODULE) [ARGS...]`, as a parent arranges it."""
    if not sys.flags.safe_path:
        del sys.path[0]
    preloaded = frozenset(sys.modules)
    from stepdoctor.cli.program import find_module, find_script

    run: Run = pickle.loads(bytes.fromhex(os.environ.pop(ORDERS)))
    find, words = (
        (find_module, sys.argv[2:]) if sys.argv[1] == "-m" else (find_script, sys.argv[1:])
    )
    try:
        program = find(words[0], words[1:])
    except ValueError as error:
        print(f"stepdoctor: {error}", file=sys.stderr)
        sys.exit(2)
    ranks = (os.environ.get(name, "") for name in ("RANK", "LOCAL_RANK"))
    rank = int(next(filter(str.isdecimal, ranks)))
    settings = replace(run.settings, entry=program.file)
    replace(run, program=program, settings=settings, rank=rank).execute(preloaded)


if __name__ == "__main__":
    main()
