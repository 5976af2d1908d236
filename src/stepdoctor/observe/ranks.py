"""Observes training in several processes. It never joins a collective, nor waits for a rank."""

import dis
import inspect
import re
import zlib
from collections.abc import Callable
from functools import partial
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from stepdoctor.facts import Backward, Batch, Crash, Place, Stack, Step
from stepdoctor.facts.replicas import ReplicaState, Wrapper
from stepdoctor.observe import measures
from stepdoctor.observe.clock import Clock
from stepdoctor.observe.replica import Replica
from stepdoctor.observe.samplers import Samplers
from stepdoctor.observe.scene import Scene
from stepdoctor.observe.weak import WeakTable
from stepdoctor.patching.frames import is_users
from stepdoctor.patching.patches import never_compile

_PART = "ranks"
_FSDP = "torch.distributed.fsdp._fully_shard._fsdp_state"
_LOST_PEER = re.compile(r"gloo.*(closed by peer|reset by peer|Broken pipe)|ncclRemoteError")
_AWAITED = re.compile(r"indices which did not receive grad for rank \d+:([\d ]+)")


class Ranks:
    def __init__(self, scene: Scene, clock: Clock) -> None:
        self._scene = scene
        self._samplers = Samplers(scene)
        self._by_wrapper: WeakTable[Replica] = WeakTable()
        self._replicas: list[Replica] = []
        """For as long as their models live: a script may drop a wrapper and train on."""
        self._failure: tuple[int, ReplicaState] | None = None
        if dist.is_available():
            scene.listen(_PART, DistributedDataParallel, "__init__", after=self._built)
            # Not `forward`, by whose file the compiler decides how to treat the wrapper.
            scene.patches.wrap(DistributedDataParallel, "_pre_forward", self._around_call)
            scene.patches.when_imported(_FSDP, self._attach_to_fsdp)
            scene.listen(_PART, dist, "barrier", after=self._last_call)
            scene.listen(_PART, dist, "destroy_process_group", self._last_call)

    def examine(self, error: BaseException, crash: Crash) -> None:
        """Fill in `crash.replicas`."""
        if _LOST_PEER.search(crash.message):  # The fault is in the rank that left.
            crash.in_torch, crash.call = False, None
        if self._failure and self._failure[0] in (id(error), id(error.__context__)):
            crash.replicas = self._failure[1]

    def _built(self, args: Any, kwargs: Any, result: None) -> None:
        self._follow_ddp(args[0], self._scene.places.here())

    def _follow_ddp(self, wrapper: DistributedDataParallel, born: Stack) -> Replica:
        model, ignored = wrapper.module, set(wrapper.parameters_to_ignore)
        record, subject = self._describe(wrapper, wrapper.process_group, born)
        record.model_kind = type(model).__name__
        record.finds_unused = wrapper.find_unused_parameters
        record.classes = frozenset(c.__name__ for m in model.modules() for c in type(m).__mro__)
        record.reduced = [
            self._scene.registry.weight(tensor)
            for name, tensor in model.named_parameters()
            if tensor.requires_grad and name not in ignored
        ]
        return self._add(wrapper, Replica(self._scene, record, model, subject, ignored))

    def _describe(self, module: nn.Module, group: Any, born: Stack) -> tuple[Wrapper, str]:
        ranks, rank = dist.get_process_group_ranks(group), dist.get_rank()
        peer = ranks[(ranks.index(rank) + 1) % len(ranks)]
        record = Wrapper(born, self._scene.registry.layer(module), rank, peer, len(ranks))
        return record, str(zlib.crc32(repr(ranks).encode()))

    def _add(self, wrapper: nn.Module, replica: Replica) -> Replica:
        if not self._replicas:
            hearers: dict[str, Callable[[Any], None]] = {
                "backward": self._backward,
                "step": self._updated,
                "batch": self._delivered,
            }
            for topic, hear in hearers.items():
                safely = partial(self._scene.run, _PART, hear)
                self._scene.overhearers.setdefault(topic, []).append(safely)
        self._scene.notice(("wrapper", replica.record.place), steps=2)
        self._replicas = [*(old for old in self._replicas if old.model() is not None), replica]
        return self._by_wrapper.set(wrapper, replica)

    @never_compile
    def _around_call(
        self, original: Callable[..., Any], wrapper: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        scene = self._scene
        if not torch.is_grad_enabled() or not scene.is_listening():
            return original(wrapper, *args, **kwargs)
        try:
            result = original(wrapper, *args, **kwargs)
        except RuntimeError as error:
            # Read the message now: Lightning replaces it.
            scene.run(_PART, self._failed, wrapper, error)
            raise
        scene.run(_PART, self._ddp_called, wrapper, (args, kwargs))
        return result

    def _ddp_called(self, wrapper: DistributedDataParallel, inputs: Any) -> None:
        replica = self._by_wrapper.get(wrapper) or self._follow_ddp(wrapper, ())
        # Under `Join` the ranks make different numbers of updates.
        replica.is_compared &= not wrapper._join_config.enable
        self._take_in(inputs)
        replica.called(syncs=wrapper.require_backward_grad_sync)

    def _failed(self, wrapper: DistributedDataParallel, error: RuntimeError) -> None:
        replica, found = self._by_wrapper.get(wrapper), _AWAITED.search(str(error))
        if replica and found:
            indices = set(map(int, found[1].split()))
            awaited = [w for index, w in enumerate(replica.record.reduced) if index in indices]
            weights = self._scene.registry.weights
            named = wrapper.module.named_parameters()
            name = next((name for name, tensor in named if weights.get(tensor) in awaited), "")
            place = self._assignment(wrapper.module, name)
            self._failure = id(error), ReplicaState(replica.record, awaited, place)

    def _assignment(self, model: nn.Module, name: str) -> Place | None:
        """The user's innermost `self.part = ...` on the way to a parameter."""
        while name:
            name, _, attribute = name.rpartition(".")
            for kind in type(model.get_submodule(name)).__mro__:
                initialiser = inspect.unwrap(kind.__init__)  # type: ignore[misc]
                if not isinstance(initialiser, FunctionType):
                    continue
                code = initialiser.__code__
                frame: Any = SimpleNamespace(f_code=code, f_globals=initialiser.__globals__)
                for instruction in dis.get_instructions(code) if is_users(frame) else ():
                    if (instruction.opname, instruction.argval) == ("STORE_ATTR", attribute):
                        return self._scene.places.place(code, instruction.offset)
        return None

    def _attach_to_fsdp(self, module: ModuleType) -> None:
        self._scene.listen(_PART, module.FSDPState, "_root_pre_forward", after=self._fsdp_called)

    def _fsdp_called(self, args: Any, kwargs: Any, result: Any) -> None:
        state, model, *inputs = args
        if not state._is_root or not torch.is_grad_enabled():
            return
        replica = self._by_wrapper.get(model)
        if replica is None:
            group = _sharding_group(state)
            if group is None:
                return
            record, subject = self._describe(model, group, ())
            replica = self._add(model, Replica(self._scene, record, model, subject, set()))
        self._take_in(inputs)
        replica.called(syncs=True)

    def _take_in(self, inputs: Any) -> None:
        intakes = [r.intake for r in self._replicas if r.intake and r.intake.wants_inputs]
        if intakes:
            digests = tuple(map(measures.digest, measures.tensors_in(inputs, depth=5)))
            for intake in intakes:
                intake.inputs.append(hash(digests) if digests and None not in digests else None)

    def _delivered(self, batch: Batch) -> None:
        for replica in self._replicas:
            if replica.intake and len(replica.intake.batches) < 8:
                replica.intake.batches.setdefault(batch.loader, []).append(batch.digest)

    def _backward(self, backward: Backward) -> None:
        if any(replica.intake for replica in self._replicas):
            self._scene.audience.tell("replica_backward", backward)
        for replica in self._replicas:
            replica.after_backward(backward)

    def _updated(self, step: Step) -> None:
        for replica in self._replicas:
            replica.after_update(step, self._samplers.latest)

    def _last_call(self, *_: Any) -> None:
        for replica in self._replicas:
            replica.last_call()


def _sharding_group(root: Any) -> Any:
    """Not the whole mesh: its other dimensions, such as a tensor-parallel one, share their data."""
    for state in root._state_ctx.all_states:
        # Older versions of torch have one group of parameters for each module.
        for parameters in vars(state).get("_fsdp_param_groups") or [state._fsdp_param_group]:
            if parameters is not None:
                return getattr(parameters.mesh_info, "shard_process_group", None)
    return None
