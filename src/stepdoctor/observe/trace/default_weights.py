"""Of very many layers that one line builds alike, the later ones share a record of their init."""

from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FrameType
from typing import Any

from torch import Tensor, nn

from stepdoctor.facts import TracedTensor
from stepdoctor.observe.core import Guard, Locations, Registry
from stepdoctor.observe.trace.recorder import MOST_ALIKE, Recorder
from stepdoctor.patching import Patches
from stepdoctor.patching.modes import HiddenMode, insert_mode, remove_mode
from stepdoctor.patching.wrappers import transparent
from stepdoctor.torch_compat.attributes import registered

RESET = "reset_parameters"


@dataclass
class DefaultWeights:
    """Counts what the `reset_parameters` of torch's layers initialises."""

    guard: Guard
    locations: Locations
    registry: Registry
    recorder: Recorder
    _alike: dict[object, tuple[int, TracedTensor | None]] = field(default_factory=dict)
    """In this step, by method, shape and stack: how many parameters got it, and the last call."""
    _wrapped: set[CodeType] = field(default_factory=set)
    _step = 0

    def record(self, mode: HiddenMode, patches: Patches, *call: Any) -> None:
        """As `Recorder.record`. After many alike, the method runs without the mode."""
        if self._step != self.recorder.step:
            self._step, self._alike = self.recorder.step, {}
        self.recorder.record(*call)
        tensor, caller = call[4:6]
        info = self.registry.parameters.get(tensor)
        if info is None or info.written is None:
            return
        key = id(caller.f_code), tensor.shape, info.written.stack
        turns = self._alike.get(key, (0, None))[0] + 1
        self._alike[key] = turns, info.written
        if turns >= MOST_ALIKE and caller.f_code not in self._wrapped:
            self._wrap(mode, patches, caller)

    def _wrap(self, mode: HiddenMode, patches: Patches, method: FrameType) -> None:
        code = method.f_code
        layer = method.f_globals[code.co_qualname.partition(".")[0]]
        if getattr(vars(layer)[RESET], "__code__", None) is code:  # Or the script has its own.
            patches.wrap(layer, RESET, partial(self._around, mode, code))
        self._wrapped.add(code)
        patches.callback(self._wrapped.discard, code)

    @transparent
    def _around(
        self, mode: HiddenMode, code: CodeType, original: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        guard = self.guard
        is_usual = len(args) == 1 and not kwargs and guard.is_listening()
        if not (is_usual and guard.run("default weights", self._shares, code, *args)):
            return original(*args, **kwargs)
        was_on = remove_mode(mode)
        try:
            return guard.call_untraced(original, args, kwargs)
        finally:
            if was_on:
                insert_mode(mode)

    def _shares(self, code: CodeType, layer: nn.Module) -> bool:
        """Give the layer's parameters the last records, if all are new and have many alike."""
        stack = self.locations.here()
        shared: list[tuple[Tensor, TracedTensor]] = []
        for tensor in registered(layer)[0].values():
            if tensor is not None:
                turns, last = self._alike.get((id(code), tensor.shape, stack), (0, None))
                if turns < MOST_ALIKE or not last or self.registry.parameters.get(tensor):
                    return False
                shared.append((tensor, last))
        for tensor, last in shared:
            self.registry.parameter(tensor, stack).written = last
        return True
