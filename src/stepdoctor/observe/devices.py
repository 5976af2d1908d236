"""Observes devices and their memory."""

import ast
import re
import shlex
import sys
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import chain, count
from types import TracebackType
from typing import Any

import torch
from torch import Tensor, nn

from stepdoctor.facts import Crash, innermost
from stepdoctor.facts.devices import DeviceState, Move, Portion, StrayState
from stepdoctor.observe import measures
from stepdoctor.observe.holdings import Holdings, Tally, by_line, portions_of, shortage_behind
from stepdoctor.observe.index_guard import IndexGuard
from stepdoctor.observe.recorder import next_node_number
from stepdoctor.observe.scene import Scene
from stepdoctor.observe.storages import device_of
from stepdoctor.observe.tracebacks import entries
from stepdoctor.observe.weak import WeakTable
from stepdoctor.observe.whereabouts import Whereabouts
from stepdoctor.patching.patches import Patches, never_compile
from stepdoctor.patching.tensor_bytes import active_ledger

_PART = "devices"
_ABOUT_DEVICES = re.compile(r"cuda|device", re.IGNORECASE)
_MOST_TALLIES = 2


class Devices:
    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._guard = IndexGuard(scene)
        self._ledger = active_ledger()
        self._moves: WeakTable[Move] = WeakTable()
        """By module, its last change of device; by optimizer, its last `load_state_dict`."""
        self._order = count()
        self._nodes_at_backward = deque([0, 0], maxlen=2)
        self._tallies = 0
        self._at_backward: list[Portion] = []
        for method in ("to", "cuda", "cpu"):
            scene.listen(_PART, nn.Module, method, after=self._moved)
        scene.listen(_PART, torch.optim.Optimizer, "load_state_dict", after=self._loaded)
        self._first_backwards = scene.patches.enter_context(Patches())
        if self._ledger is None:
            self._first_backwards.wrap(torch.autograd, "backward", self._around_backward)
        scene.overhearers.setdefault("backward", []).append(partial(scene.run, _PART, self._pulse))

    def _pulse(self, _backward: object) -> None:
        self._nodes_at_backward.append(next_node_number())
        self._ledger = active_ledger() or self._ledger
        self._guard.follow_virtual_gpu()

    def _moved(self, args: Any, kwargs: Any, module: nn.Module) -> None:
        self._ledger = active_ledger() or self._ledger
        first = next(chain(module.parameters(), module.buffers()), None)
        if first is None:
            return
        move = Move(innermost(self._scene.places.here(1)), device_of(first), next(self._order))
        for part in module.modules():
            before = self._moves.get(part)
            if move.device != (before.device if before else "cpu"):
                self._moves.set(part, move)

    def _loaded(self, args: Any, kwargs: Any, result: None) -> None:
        self._moves.set(args[0], Move(innermost(self._scene.places.here(1)), "", next(self._order)))

    @never_compile
    def _around_backward(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._scene.is_listening():
            self._scene.run("memory by line", self._tally, args, kwargs)
        return original(*args, **kwargs)

    def _tally(self, args: Any, kwargs: Any) -> None:
        """Without a ledger, count what is alive as backward begins, which is about the peak."""
        self._tallies += 1
        if self._tallies == _MOST_TALLIES:
            self._first_backwards.close()
        roots = list(measures.tensors_in(args[0] if args else kwargs.get("tensors")))
        if roots and not torch._C._are_functorch_transforms_active():
            tally = Tally(self._scene, device_of(roots[0]))
            with torch._C.DisableTorchFunction():
                tally.model()
                tally.graph(roots)
            self._at_backward = max(by_line(tally.blocks.values()), self._at_backward, key=_total)

    def peak(self) -> tuple[int, int] | None:
        """The most bytes that any one card held, and its limit. None if no card was used."""
        if ledger := active_ledger() or self._ledger:
            return max((device.peak, device.limit) for device in ledger.devices)
        if not torch.cuda.is_initialized():
            return None
        # The allocator keeps these figures on the host, so a lost context does not matter.
        cards = range(torch.cuda.device_count())
        peak, card = max((torch.cuda.max_memory_allocated(card), card) for card in cards)
        return peak, torch.cuda.get_device_properties(card).total_memory

    def portions(self) -> list[Portion]:
        """What the peak was made of, largest first."""
        if ledger := active_ledger() or self._ledger:
            peaks = [device.peak for device in ledger.devices]
            return portions_of(self._scene, ledger.at_peak(peaks.index(max(peaks))))
        return self._at_backward

    def examine(self, error: BaseException, crash: Crash) -> None:
        """Fill in `crash.devices`."""
        statement = crash.place.statement if crash.place else None
        shortage = shortage_behind(error, is_scripts_own=isinstance(statement, ast.Raise))
        if shortage is None and not _ABOUT_DEVICES.search(crash.message):
            return
        state = crash.devices = DeviceState(shlex.join(sys.argv))
        if shortage is None and "CUDA error" in crash.message:
            return
        if shortage is not None:
            with torch._C.DisableTorchFunction():
                holdings = Holdings(self._scene, shortage, error)
                state.shortage = holdings.examine(self._nodes_at_backward[0])
        frames = entries(error.__traceback__)
        whereabouts = Whereabouts(self._scene, frames)
        state.scopes, state.operands = whereabouts.scopes(), whereabouts.operands(crash)
        state.attributes = whereabouts.attributes()
        state.moves = {
            self._scene.registry.layer(thing): move
            for thing, move in self._moves.items()
            if isinstance(thing, nn.Module)
        }
        state.stray_state = self._stray_state(frames)

    def _stray_state(self, frames: list[TracebackType]) -> StrayState | None:
        owners = (entry.tb_frame.f_locals.get("self") for entry in reversed(frames))
        optimizer = next((o for o in owners if isinstance(o, torch.optim.Optimizer)), None)
        for parameter, entry in optimizer.state.items() if optimizer else ():
            assert optimizer is not None
            for key, held in entry.items() if isinstance(entry, dict) else ():
                is_shaped = isinstance(held, Tensor) and key != "step"
                if is_shaped and device_of(held) != device_of(parameter):
                    return StrayState(
                        self._scene.registry.optimizer(optimizer),
                        key,
                        device_of(held),
                        device_of(parameter),
                        self._moves.get(optimizer),
                        self._last_move_of(parameter),
                    )
        return None

    def _last_move_of(self, parameter: Tensor) -> Move | None:
        for thing, move in self._moves.items():
            if any(held is parameter for held in getattr(thing, "_parameters", {}).values()):
                return move
        return None


def _total(portions: list[Portion]) -> int:
    return sum(portion.nbytes for portion in portions)
