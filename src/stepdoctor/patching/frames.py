"""Tells the user's frames from those of libraries, and from our own."""

import os
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import CodeType, FrameType, FunctionType
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])
Call = tuple[CodeType, int]
"""A code object, and the offset of the instruction that it is running."""

STAND_IN = "<stepdoctor call>"
"""The function name of a frame of ours that carries its caller's file and line."""

WRAPPER_FILE = "<stepdoctor, skipped like importlib._bootstrap>"
"""The file name of our frames that lie between the script's. `warnings` and `logging` don't count
a frame with those last two words in its file name when they look for a caller."""

HANDLE_TORCH_FUNCTION = "handle_torch_function"
"""Under a mode, a torch function written in Python calls this, and then runs again from its top."""

_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_LAUNCHERS = sysconfig.get_path("scripts")
_PACKAGE_FOLDERS = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
# Frameworks stay libraries when installed from a checkout, and so does the code they generate.
_FRAMEWORKS = frozenset(
    {"torch", "torch_geometric", "transformers", "accelerate", "lightning", "pytorch_lightning"}
    | {"peft", "trl"}
)
_TYPED_IN = ("<stdin", "<python-input", "<ipython-input", "<cell", "<doctest")

_is_user_file: dict[str, bool] = {}
_stand_ins: dict[tuple[int, int], tuple[CodeType, ...]] = {}
"""By instruction, as finding its line takes a search. Each entry holds the caller's code alive."""
_MOST_STAND_INS = 20_000
_claimed: list[str] = []
_thread = threading.local()


def claim_as_users(entry: str) -> None:
    """Count a script as the user's code wherever it is installed, and its package with it."""
    root = os.path.abspath(entry)
    while os.path.exists(os.path.join(os.path.dirname(root), "__init__.py")):
        root = os.path.dirname(root)
    _claimed.append(root + os.sep if os.path.isdir(root) else root)
    _is_user_file.clear()


def is_own(code: CodeType) -> bool:
    return code.co_filename.startswith((_OWN_FOLDER, WRAPPER_FILE)) or code.co_name == STAND_IN


def skipped(function: Function) -> Function:
    """For a function that passes the script's call on: warnings skip its frame."""
    function.__code__ = function.__code__.replace(co_filename=WRAPPER_FILE)
    return function


def stand_in(caller: FrameType) -> Callable[[Callable[..., Any], Any, Any], Any]:
    """A function to call through, so that torch's warnings name the caller's line, not ours."""
    code = caller.f_code
    if sys.gettrace() or sys.getprofile():  # A debugger would stop at that line again.
        known: tuple[CodeType, ...] = (
            _stand_in_code(f"<{code.co_filename}>", caller.f_lineno or 0),
            code,
        )
    elif not (known := _stand_ins.get(key := (id(code), caller.f_lasti), ())):
        if len(_stand_ins) >= _MOST_STAND_INS:
            _stand_ins.clear()
        known = _stand_ins[key] = _stand_in_code(code.co_filename, caller.f_lineno or 0), code
    return FunctionType(known[0], caller.f_globals)


@cache
def _stand_in_code(file: str, line: int) -> CodeType:
    code = (lambda function, args, kwargs: function(*args, **kwargs)).__code__
    return code.replace(co_filename=file, co_firstlineno=line, co_name=STAND_IN)


def real_caller(frame: FrameType) -> FrameType:
    """`frame`, or if that is `handle_torch_function`, the caller of the function that called it."""
    if frame.f_code.co_name == HANDLE_TORCH_FUNCTION and frame.f_back and frame.f_back.f_back:
        return frame.f_back.f_back
    return frame


def is_users_file(file: str, module: str) -> bool:
    if file.startswith(_OWN_FOLDER) or module.partition(".")[0] in _FRAMEWORKS:
        return False
    if file.startswith("<"):
        return file.startswith(_TYPED_IN) or (file == "<string>" and module == "__main__")
    if file.startswith(tuple(_claimed)):
        return True
    installed = file.startswith(_STANDARD_LIBRARY) or any(p in file for p in _PACKAGE_FOLDERS)
    return not installed and os.path.dirname(file) != _LAUNCHERS


def is_users(frame: FrameType) -> bool:
    code = frame.f_code
    verdict = _is_user_file.get(code.co_filename)
    if verdict is None:
        verdict = is_users_file(code.co_filename, str(frame.f_globals.get("__name__")))
        if code.co_filename != "<string>":  # `python -c` and generated functions share this name.
            _is_user_file[code.co_filename] = verdict
    return verdict and code.co_name != STAND_IN


def user_frames(limit: int = 8) -> tuple[Call, ...]:
    """The user's calls that are running now, innermost first."""
    calls: list[Call] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and len(calls) < limit:
        # Most frames are known to be a library's, and this runs in every step.
        if _is_user_file.get(frame.f_code.co_filename) is not False and is_users(frame):
            calls.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return tuple(calls)


@contextmanager
def internal_work() -> Iterator[None]:
    """Mark this thread's work as a probe of our own, which a watch must not take for training."""
    before = is_internal_work()
    _thread.is_internal = True
    try:
        yield
    finally:
        _thread.is_internal = before


def is_internal_work() -> bool:
    return "is_internal" in _thread.__dict__ and _thread.is_internal
