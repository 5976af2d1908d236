"""Notices the workers that a script starts, and sends the watch along with them."""

import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from stepdoctor.cli.worker import ORDERS, Worker
from stepdoctor.patching import Patches

_HELPERS = ("torch.utils.data", "torch._inductor", "multiprocessing", "concurrent", "joblib")
_SPAWN = "torch.multiprocessing.spawn"


Orders = Callable[[], bytes | None]
"""Called for each worker. None leaves it unwatched."""


def follow_launches(patches: Patches, get_orders: Orders) -> None:
    pid = os.getpid()

    def unless_forked() -> bytes | None:
        return get_orders() if os.getpid() == pid else None

    for name, follow in (
        ("multiprocessing.process", _follow_processes),
        ("subprocess", _follow_commands),
    ):
        patches.when_imported(name, functools.partial(follow, patches, unless_forked))


def _follow_processes(patches: Patches, get_orders: Orders, module: ModuleType) -> None:
    original = module.BaseProcess.start

    @functools.wraps(original)
    def start(process: Any) -> Any:
        target = vars(process).get("_target")
        home = str(getattr(target or type(process), "__module__", ""))
        is_helper = any(home == name or home.startswith(f"{name}.") for name in _HELPERS)
        orders = None if is_helper else get_orders()
        if orders is None:
            return original(process)
        if home == _SPAWN:
            # Inside torch's wrapper, which turns an exception into text.
            function, index, *rest = process._args
            process._args = (Worker(orders, function, rank=index), index, *rest)
            return original(process)
        process.run = Worker(orders, process.run, rank=None)
        try:
            return original(process)
        finally:
            del process.run

    patches.replace(module.BaseProcess, "start", start)


def _follow_commands(patches: Patches, get_orders: Orders, module: ModuleType) -> None:
    original = module.Popen.__init__

    @functools.wraps(original)
    def __init__(popen: Any, args: Any, *more: Any, **options: Any) -> None:
        is_rank = _is_another_rank(options.get("env")) and not options.get("shell")
        command = _watched_command(args) if is_rank else None
        orders = command and get_orders()
        if not orders:
            original(popen, args, *more, **options)
            return
        options["env"] = {**options["env"], ORDERS: orders.hex()}
        original(popen, command, *more, **options)
        popen.args = args

    patches.replace(module.Popen, "__init__", __init__)


def _is_another_rank(environment: Any) -> bool:
    """A helper that a rank starts inherits that rank's variables."""
    given = environment or {}
    return any(
        str(given.get(name)).isdecimal() and given[name] != os.environ.get(name)
        for name in ("RANK", "LOCAL_RANK")
    )


def _watched_command(command: Any) -> list[Any] | None:
    """For this Python with a script or a module, as Lightning and torchrun start their ranks."""
    if not isinstance(command, list | tuple) or not command or command[0] != sys.executable:
        return None
    flags = 1
    while flags < len(command) and command[flags] in ("-u", "-O", "-OO", "-B"):
        flags += 1
    program = [os.fsdecode(word) for word in command[flags:]]
    name = program[1:2] if program[:1] == ["-m"] else program[:1]
    if not name or name[0].startswith("-") or os.path.basename(name[0]) == "stepdoctor":
        return None
    return [*command[:flags], "-m", Worker.__module__, *program]
