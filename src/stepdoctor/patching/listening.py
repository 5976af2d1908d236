"""Listens to a library's calls, also before torch is imported."""

import os
import traceback
from collections.abc import Callable
from functools import partial, wraps
from inspect import getattr_static
from types import ModuleType
from typing import Any, TypeVar

from stepdoctor.patching.frames import skipped
from stepdoctor.patching.patches import Patches
from stepdoctor.patching.tracebacks import is_from_signal_handler, past_own_frames

T = TypeVar("T")


def reason_for(error: Exception) -> str:
    """Why a part was switched off. Under STEPDOCTOR_DEBUG this prints the traceback too."""
    if os.environ.get("STEPDOCTOR_DEBUG"):
        traceback.print_exception(error)
    return f"{type(error).__name__}: {error}"


class Listener:
    """The patches of one part. If its code raises, it is switched off, and `failed` is told why."""

    def __init__(self, patches: Patches, failed: Callable[[str], None]) -> None:
        self._patches, self._failed = patches, failed
        self.is_on = True

    def run(self, work: Callable[..., T], *args: Any) -> T | None:
        try:
            return work(*args) if self.is_on else None
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            self.is_on = False
            self._failed(reason_for(error))
            return None

    def when_imported(self, module: str, attach: Callable[[ModuleType], None]) -> None:
        self._patches.when_imported(module, partial(self.run, attach))

    def listen(
        self,
        owner: Any,
        function: str,
        before: Callable[..., Any] | None = None,
        after: Callable[..., Any] | None = None,
    ) -> None:
        """Call `before(args, kwargs)` and `after(args, kwargs, result)` around a function.

        It may be a method or a class method, and then `args` starts with its object or class.
        """
        stored = getattr_static(owner, function)
        is_described = isinstance(stored, classmethod | staticmethod)
        original = stored.__func__ if is_described else stored
        active = [self.run]  # Emptied at the end, for anyone who still holds the wrapper.

        @wraps(original)
        @skipped
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if before and active:
                active[0](before, args, kwargs)
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                error.__traceback__ = past_own_frames(error.__traceback__)
                raise
            if after and active:
                active[0](after, args, kwargs, result)
            return result

        self._patches.replace(owner, function, type(stored)(wrapper) if is_described else wrapper)
        self._patches.callback(active.clear)
