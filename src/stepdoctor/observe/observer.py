"""All observers of one watch, joined."""

import os
import platform
import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch import Tensor

from stepdoctor.facts import Influence, TraceAhead
from stepdoctor.observe.backward import Backwards
from stepdoctor.observe.bad_numbers import BadNumbers
from stepdoctor.observe.census import Census
from stepdoctor.observe.clipping import Clipping
from stepdoctor.observe.clock import Clock
from stepdoctor.observe.compiled import step_aside_for_compiler
from stepdoctor.observe.data import Data
from stepdoctor.observe.devices import Devices
from stepdoctor.observe.failure import FailureSaver
from stepdoctor.observe.graph import standing
from stepdoctor.observe.history import History
from stepdoctor.observe.influence import measure_influence
from stepdoctor.observe.modules import Modules
from stepdoctor.observe.outlines import Outlines
from stepdoctor.observe.postmortem import PostMortem
from stepdoctor.observe.ranks import Ranks
from stepdoctor.observe.reader import Reader
from stepdoctor.observe.registry import parameters_of
from stepdoctor.observe.scaling import Scaling
from stepdoctor.observe.scene import Audience, Scene
from stepdoctor.observe.schedule import Schedule
from stepdoctor.observe.tracebacks import entries
from stepdoctor.observe.updates import Updates

_attached: "weakref.WeakSet[Observer]" = weakref.WeakSet()


def _leave_forked_child() -> None:
    """A loader's worker inherits our patches; its work is not the run's."""
    for observer in _attached:
        observer.scene.stop()


@contextmanager
def other_watches_paused() -> Iterator[None]:
    """For work that runs under a watch of its own, which `unwatched` would blind too."""
    with ExitStack() as resume:
        for scene in [observer.scene for observer in _attached if observer.scene.active]:
            scene.run("pause", scene.express.catch_up)
            resume.callback(scene.sync)
            resume.callback(setattr, scene, "active", True)
            scene.stop()
        yield


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_leave_forked_child)


class Observer:
    def __init__(self, audience: Audience, schedule: Schedule, save_failure: Path | None) -> None:
        scene = self.scene = Scene(audience, schedule)
        self.history, self._reader = History(), Reader()
        self.clock = Clock(scene, self.history, self._reader)
        self.saver = FailureSaver(scene, save_failure) if save_failure else None
        self._census = Census(scene.registry)
        self._outlines = Outlines(scene.recorder)
        self._bad_numbers = BadNumbers(scene, self._outlines, self._keep_evidence)
        self._is_device_lost = False

    def attach(self) -> None:
        scene, census, bad_numbers = self.scene, self._census, self._bad_numbers
        scaling = Scaling(scene)
        updates = Updates(scene, self.clock, census, bad_numbers, self.history, self._reader)
        self._post_mortem = PostMortem(
            scene,
            self._outlines,
            lambda: (self._backwards.previous, self._backwards.nodes_at_previous),
            lambda: sorted(updates.latest.values(), key=lambda step: step.step),
        )
        self._backwards: Backwards = Backwards(
            scene,
            self.clock,
            census,
            bad_numbers,
            self._outlines,
            self.history,
            self._reader,
            scaling,
            lambda: updates.in_closure,
            self._post_mortem.backward_failed,
        )
        Clipping(scene, census, scaling)
        Modules(scene)
        self._data = Data(scene, self.saver.keep_batch if self.saver else None)
        self.devices = Devices(scene)
        self._ranks = Ranks(scene, self.clock)
        step_aside_for_compiler(scene)
        _attached.add(self)
        scene.sync()

    def detach(self) -> None:
        self.scene.stop()
        self.scene.tracer.retire()
        self.scene.patches.close()
        self.scene.recorder.forget()
        self.scene.registry.weights.clear()
        _attached.discard(self)

    def _keep_evidence(self) -> None:
        if self.saver:
            self.scene.run("--save-failure", self.saver.take_snapshot)

    def answer(self, request: object) -> object:
        """Carry out what a rule has asked for."""
        if isinstance(request, TraceAhead):
            self.scene.trace_ahead(request.steps)
        elif isinstance(request, Influence) and self._backwards.graph is not None:
            arguments = request, self._backwards.graph, self.scene.recorder
            return self.scene.run("influence probe", measure_influence, *arguments)
        return None

    def resume(self) -> None:
        self.scene.schedule.restart(self.scene.step)
        self._bad_numbers.start_afresh()
        self.scene.begin_trace(whole=False)

    def crashed(self, error: BaseException) -> None:
        scene = self.scene
        crash, suspects = self._post_mortem.examine(error)
        crash.loader, crash.environment = self._data.latest, environment()
        if not torch.is_grad_enabled():
            # It is not listened to, as every optimizer's step calls it twice.
            switches = scene.places.calls_of("set_grad_enabled")
            lasting = (
                p
                for p in switches
                if p.text.strip().startswith(p.code[:8]) and "True" not in p.code
            )
            crash.grad_disabled_at = next(lasting, None)
        scene.run("devices", self.devices.examine, error, crash)
        scene.run("ranks", self._ranks.examine, error, crash)
        if self.saver:
            frames = [entry.tb_frame for entry in entries(error.__traceback__)]
            scene.run("--save-failure", self.saver.take_snapshot, frames)
        self.clock.end_trace()
        scene.registry.survey()
        if "CUDA error" in crash.message:
            self._is_device_lost = True
        else:
            was_pending = self._bad_numbers.pending is not None
            self._bad_numbers.at_end(crashed=True)
            if was_pending and self._bad_numbers.is_spoilt:
                return
            if self._bad_numbers.in_leftovers(suspects, crash.stack, crashed=True):
                return
        scene.audience.tell("crash", crash)

    def settle(self, *, finished: bool) -> None:
        scene = self.scene
        self.clock.end_trace()
        if not self._is_device_lost:
            self._reader.flush()
            self._bad_numbers.at_end(crashed=False)
            for optimizer, record in scene.registry.optimizers.items():
                self._census.compare(parameters_of(optimizer) if self.clock.backwards else ())
                self._bad_numbers.check_weights(record, record.born, None)
            script = vars(sys.modules["__main__"]).values()
            tensors = [thing for thing in script if type(thing) is Tensor]
            losses = [t for t in tensors if standing(t) == "computed" and t.numel() == 1]
            if self.clock.backwards:
                self._bad_numbers.in_leftovers(losses, (), crashed=False)
        self.clock.review(final=True, finished=finished)


def environment() -> dict[str, str]:
    """Asks nothing that would start CUDA."""
    in_use = torch.cuda.is_initialized()
    return {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "platform": f"{platform.system()} {platform.machine()}",
        "device": torch.cuda.get_device_name() if in_use else "cpu",
        "cuda build": torch.version.cuda or "none",
        **(
            {"CUDA_VISIBLE_DEVICES": os.environ["CUDA_VISIBLE_DEVICES"]}
            if "CUDA_VISIBLE_DEVICES" in os.environ
            else {}
        ),
        **({"mps": "available"} if torch.backends.mps.is_available() else {}),
    }
