"""Keeps DistributedDataParallel's ranks in step while each splits and retries by itself.

No collective runs during an attempt, since the other ranks would wait for one that has failed.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from stepdoctor.patching.frames import unwatched


class Replicas:
    def __init__(self, wrappers: list[DistributedDataParallel]) -> None:
        self._wrappers = wrappers

    @classmethod
    def of(cls, model: nn.Module) -> "Replicas | None":
        """None for a model that runs alone. Refuses one that communicates inside a pass."""
        if not (dist.is_available() and dist.is_initialized()):
            return None
        for module in model.modules():
            if culprit := _communicates(module):
                raise ValueError(
                    f"{culprit} communicates during forward or backward, so the other ranks "
                    "would wait for ever for one that has run out of memory. It is not supported."
                )
        wrappers = [m for m in model.modules() if isinstance(m, DistributedDataParallel)]
        return cls(wrappers) if wrappers else None

    @contextmanager
    def apart(self) -> Iterator[None]:
        """Do now what the next forward pass would communicate, and nothing more until the end."""
        with ExitStack() as stack:
            for wrapper in self._wrappers:
                if wrapper.reducer._rebuild_buckets():
                    wrapper._has_rebuilt_buckets = True
                if wrapper.will_sync_module_buffers():
                    wrapper._sync_buffers()
                wrapper.require_forward_param_sync = False
                stack.enter_context(wrapper.no_sync())
            yield

    def least(self, number: int) -> int:
        """The smallest of the ranks' numbers."""
        for wrapper in self._wrappers:
            shared = torch.tensor(number, device=wrapper.device)
            dist.all_reduce(shared, dist.ReduceOp.MIN, group=wrapper.process_group)
            number = int(shared)
        return number

    def syncing(self) -> bool:
        """False inside the user's own `no_sync()`."""
        return any(wrapper.require_backward_grad_sync for wrapper in self._wrappers)

    def average_gradients(self) -> None:
        """Run each wrapper's own reducer, so that its buckets and communication hooks apply."""
        for wrapper in self._wrappers:
            if not wrapper.require_backward_grad_sync:
                continue
            trained = [p for p in wrapper._module_parameters if p.requires_grad]
            if wrapper.find_unused_parameters:
                trained = [p for p in trained if p.grad is not None]
            # With nothing to average, one gradient of zeros still has to start the reducer.
            trained = trained or wrapper._module_parameters
            anchor = _AddNothing.apply(*trained)  # type: ignore[no-untyped-call]
            wrapper.reducer.prepare_for_forward()
            wrapper.reducer.prepare_for_backward([anchor] if wrapper.find_unused_parameters else [])
            with unwatched():
                anchor.backward()
            wrapper.require_forward_param_sync = True


class _AddNothing(torch.autograd.Function):
    """Tells the reducer that these parameters' gradients are ready."""

    @staticmethod
    def forward(context: object, *parameters: Tensor) -> Tensor:
        context.parameters = parameters  # type: ignore[attr-defined]
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(context: object, _: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(_zeros_for, context.parameters))  # type: ignore[attr-defined]


def _zeros_for(parameter: Tensor) -> Tensor:
    if parameter.grad is not None and parameter.grad.is_sparse:
        return torch.zeros_like(parameter.grad)
    return parameter.new_zeros(()).expand_as(parameter)


def _communicates(module: nn.Module) -> str | None:
    if isinstance(module, nn.SyncBatchNorm):
        return "SyncBatchNorm"
    if isinstance(module, DistributedDataParallel) and module.static_graph:
        return "DistributedDataParallel with static_graph=True"
    sharded = {"FullyShardedDataParallel", "FSDPModule"}
    return "FSDP" if sharded & {kind.__name__ for kind in type(module).__mro__} else None
