"""The boundary between our code and the script's."""

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from stepdoctor.facts import PartDisabled, Unwatched
from stepdoctor.observe.core.bus import EventBus
from stepdoctor.observe.core.fast_path import FastPath
from stepdoctor.patching.allocations import active_tracker
from stepdoctor.patching.frames import is_internal_work
from stepdoctor.patching.listening import reason_for
from stepdoctor.patching.modes import hidden_from_script
from stepdoctor.patching.tracebacks import is_from_signal_handler
from stepdoctor.patching.wrappers import transparent
from stepdoctor.torch_compat import private
from stepdoctor.torch_compat.compiler import never_compile_within
from stepdoctor.torch_compat.dispatch import is_symbolic
from stepdoctor.torch_compat.errors import is_device_lost

T = TypeVar("T")

HIDING = "hiding from modes and the profiler"
_FRAMES_PER_WRAPPED_CALL = 3
_OWN_FRAMES, _LARGEST_LIMIT = 200, 2**31 - 1
"""Our work gets so many frames beyond the script's recursion limit, which is a C integer."""


@dataclass
class Guard:
    """Runs our own code so that neither we nor the script observe it, and holds back its errors."""

    bus: EventBus
    fast_path: FastPath
    thread: int = field(default_factory=threading.get_ident)
    """The one thread that is watched."""
    failed: set[str] = field(default_factory=set)
    is_active = True
    is_busy = can_hide = False

    def start_hiding(self) -> None:
        private.require(private.no_dispatch_modes, private.enable_profiling, private.ModeKey)
        private.require(private.get_dispatch_mode, private.pop_function_mode, is_symbolic())
        with private.no_subclass_function(), hidden_from_script():
            self.can_hide = True

    @never_compile_within
    def is_listening(self) -> bool:
        if self.is_busy or not self.is_active or threading.get_ident() != self.thread:
            return False
        return not (is_internal_work() or (self.can_hide and is_symbolic()))

    @never_compile_within
    def run(self, part: str, work: Callable[..., T], *args: Any) -> T | None:
        """If `work` raises, `part` is switched off: nothing more runs under that name."""
        was_busy, self.is_busy = self.is_busy, True
        limit = sys.getrecursionlimit()
        try:
            _move_limit(limit, limit + _OWN_FRAMES)
            if self.fast_path.backlog:
                self.hidden(self.fast_path.flush)
            if part in self.failed:
                return None
            return self.hidden(work, *args)
        except Exception as error:
            self.fail(part, error)
            return None
        finally:
            self.is_busy = was_busy
            _move_limit(limit + _OWN_FRAMES, limit)

    def run_nested(self, part: str, work: Callable[..., object], *args: Any) -> None:
        """As `run`, at less cost, for work that only ever runs inside another `run`."""
        if part not in self.failed:
            try:
                work(*args)
            except Exception as error:
                self.fail(part, error)

    def hidden(self, work: Callable[..., T], *args: Any) -> T:
        """Call it unseen by tensor subclasses, and by the script's modes and profiler."""
        if not self.can_hide:
            return work(*args)
        # The virtual GPU's mode must still tell us which device a tensor is on.
        is_virtual = active_tracker() is not None
        with private.no_subclass_function() if is_virtual else private.no_torch_function():
            has_modes = is_virtual and private.function_mode_count()
            if not (has_modes or private.dispatch_mode_count() or private.is_profiling()):
                return work(*args)
            with hidden_from_script():
                return work(*args)

    @transparent
    def call_untraced(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call one of torch's functions, whose insides are of no interest."""
        was_busy, self.is_busy = self.is_busy, True
        limit = sys.getrecursionlimit()
        try:
            # `Module.train` calls itself for each level of a model, each time through our wrapper.
            _move_limit(limit, limit * _FRAMES_PER_WRAPPED_CALL)
            return function(*args, **kwargs)
        finally:
            self.is_busy = was_busy
            _move_limit(limit * _FRAMES_PER_WRAPPED_CALL, limit)

    def fail(self, part: str, error: Exception) -> None:
        if is_from_signal_handler(error):  # It is the script's, and only happened to arrive here.
            raise error
        # The script's endless recursion may reach its end in a frame of ours.
        if part in self.failed or (isinstance(error, RecursionError) and not self.is_busy):
            return
        self.failed.add(part)
        if is_device_lost(error):  # The script's own next call will fail too.
            self.bus.publish(Unwatched("device-lost", "what followed a failed kernel"))
        else:
            self.bus.publish(PartDisabled(part, reason_for(error)))


@never_compile_within
def _move_limit(old: int, new: int) -> None:
    """Change the recursion limit, unless the script has set another meanwhile."""
    if sys.getrecursionlimit() == old and new <= _LARGEST_LIMIT:
        sys.setrecursionlimit(new)
