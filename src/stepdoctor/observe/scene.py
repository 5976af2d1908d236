"""What all observers share: the step count, the trace, and a safe way to listen to torch."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, Protocol

from stepdoctor.facts import Trace
from stepdoctor.facts.events import Event
from stepdoctor.observe import tracer
from stepdoctor.observe.express import Express
from stepdoctor.observe.places import Places
from stepdoctor.observe.recorder import Recorder
from stepdoctor.observe.registry import Registry
from stepdoctor.observe.schedule import Schedule
from stepdoctor.patching import Patches
from stepdoctor.patching.frames import is_unwatched
from stepdoctor.patching.patches import never_compile, never_compile_within

_MOST_EVENTS = 2_000
_ASKED_BUDGET = 20
"""A step that the user asked to have traced may make this many times more calls."""


class Audience(Protocol):
    """Whoever the facts are for."""

    def tell(self, topic: str, fact: object) -> None: ...
    def may_lag(self) -> bool: ...
    def stepped(self, steps: int) -> None: ...
    def disable(self, part: str, error: Exception) -> None: ...
    def blind_to(self, what: str) -> None: ...


class Scene:
    def __init__(self, audience: Audience, schedule: Schedule) -> None:
        self.audience = audience
        self.schedule = schedule
        self.patches = Patches()
        self.places = Places()
        self.registry = Registry()
        self.recorder = Recorder(self.places, self.registry)
        self.tracer = tracer.Tracer(self.recorder, lambda error: self.fail("trace", error))
        self.express = Express()
        self.step = 0
        self.traced = self.inspected = True
        self.pauses = 0
        """While above zero the mode stays off: in backward, in an update, in compiled code."""
        self.active = True
        self.overhearers: dict[str, list[Callable[[Any], None]]] = {}
        """By topic: observers that build on the events of others."""
        self._busy = False
        self.failed: set[str] = set()
        self.refill()

    @property
    def trace(self) -> Trace:
        return self.recorder.trace

    @never_compile_within
    def is_listening(self) -> bool:
        return (
            self.active
            and not self._busy
            and threading.get_ident() == self.tracer.thread
            and not is_unwatched()
        )

    @never_compile_within
    def run(self, part: str, work: Callable[..., Any], *args: Any) -> Any:
        """Do some of our own work, unseen by our own listeners. If it raises, `part` is retired."""
        was_busy, self._busy, self.tracer.muted = self._busy, True, True
        try:
            if self.express.backlog:
                self.express.catch_up()
            return None if part in self.failed else work(*args)
        except Exception as error:
            self.fail(part, error)
            return None
        finally:
            self._busy = was_busy
            self.tracer.muted = was_busy or "trace" in self.failed
            if self.traced or self.tracer.installed:
                self.sync()

    @never_compile
    def unheard(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call one of torch's functions, whose insides are of no interest."""
        before = self._busy, self.tracer.muted
        self._busy = self.tracer.muted = True
        try:
            return function(*args, **kwargs)
        finally:
            self._busy, self.tracer.muted = before

    @never_compile_within
    def follow_thread(self, *, may_move: bool) -> None:
        """Training is going on in this thread: watch it, unless another one is being watched."""
        if threading.get_ident() == self.tracer.thread or self._busy or is_unwatched():
            return
        if may_move or all(t.ident != self.tracer.thread for t in threading.enumerate()):
            self.tracer.thread = threading.get_ident()
            self.schedule.restart(self.step + 1)
        else:
            self.audience.blind_to("training in a second thread")

    def fail(self, part: str, error: Exception) -> None:
        if part not in self.failed:
            self.failed.add(part)
            self.tracer.muted |= part == "trace"
            if "CUDA error" in str(error):  # The script's own next call will fail too.
                self.audience.blind_to("what followed a failed kernel")
            else:
                self.audience.disable(part, error)

    def listen(
        self,
        part: str,
        owner: Any,
        name: str,
        before: Callable[..., Any] | None = None,
        after: Callable[..., Any] | None = None,
        *,
        opaque: bool = False,
        only_if: Callable[[], object] | None = None,
    ) -> None:
        """Call `before(args, kwargs)` and `after(args, kwargs, result)` around a function.

        Nothing is heard or traced inside an `opaque` one. `only_if` spares the cost of
        listening where nothing would come of it.
        """

        @never_compile
        def around(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if self.pauses or (only_if and not only_if()) or not self.is_listening():
                return original(*args, **kwargs)
            if before:
                self.run(part, before, args, kwargs)
            result = self.unheard(original, args, kwargs) if opaque else original(*args, **kwargs)
            if after:
                self.run(part, after, args, kwargs, result)
            return result

        self.patches.wrap(owner, name, around)

    def emit(self, topic: str, event: Event) -> None:
        if self.traced and len(self.trace.events) < _MOST_EVENTS:
            self.trace.events.append(event)
        self.audience.tell(topic, event)
        for hear in self.overhearers.get(topic, ()):
            hear(event)

    def sync(self) -> None:
        """Put the mode on torch's stack, or take it off, as the moment calls for."""
        thread = threading.get_ident()
        wanted = self.active and self.traced and not self.pauses and "trace" not in self.failed
        wanted = wanted and self.tracer.budget > 0 and thread == self.tracer.thread
        if wanted and thread not in self.tracer.installed:
            self.tracer.install()
        elif thread in self.tracer.installed and not wanted:
            self.tracer.remove()

    def stop(self) -> None:
        self.active = False
        self.express.steps_left, self.express.backlog = 0, []
        self.sync()

    def trace_ahead(self, steps: int = 1) -> None:
        """Trace what is left of this step, and `steps` more."""
        if self.schedule.extend(self.step, steps) and not self.traced:
            self.begin_trace(whole=False)

    def notice(self, happening: Hashable, steps: int = 1) -> None:
        """Trace ahead if this has not happened before."""
        if self.schedule.is_novel(happening):
            self.trace_ahead(steps)
            self.refill()

    def refill(self) -> None:
        scale = _ASKED_BUDGET if self.schedule.is_asked_for(self.step) else 1
        if len(self.trace.values) < 4 * scale * tracer.CALLS_PER_STEP:
            self.tracer.budget = scale * tracer.CALLS_PER_STEP
            self.tracer.budget_without_gradient = scale * tracer.CALLS_WITHOUT_GRADIENT

    def begin_trace(self, *, whole: bool) -> None:
        self.traced = self.inspected = True
        self.express.steps_left = 0
        self.recorder.begin(Trace(self.step, whole))
        self.refill()
