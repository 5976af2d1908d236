"""The kernels that have no second derivative, and how to avoid each."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from stepdoctor.losses._input_gradient.attention import is_fused_attention
from stepdoctor.losses._input_gradient.graph import nodes_behind


class Obstacle(NamedTuple):
    name: str
    matches: Callable[[Any], bool]
    avoid: Callable[[], AbstractContextManager[Any]]
    advice: str


_COMPILED = Obstacle(
    "a compiled model",
    lambda node: node.name() == "CompiledFunctionBackward",
    lambda: torch.compiler.set_stance("force_eager"),
    'torch.compiler.set_stance("force_eager")',
)
_OBSTACLES = [
    _COMPILED,
    # Without dropout, `attention` has a way round. A kernel's dropout mask cannot be drawn again.
    Obstacle(
        "fused attention with dropout",
        lambda node: is_fused_attention(node) and node._saved_dropout_p > 0,
        lambda: sdpa_kernel(SDPBackend.MATH),
        "torch.nn.attention.sdpa_kernel(SDPBackend.MATH)",
    ),
    Obstacle(
        "a cuDNN recurrent layer",
        lambda node: node.name() == "CudnnRnnBackward0",
        lambda: torch.backends.cudnn.flags(enabled=False),
        "torch.backends.cudnn.flags(enabled=False)",
    ),
]


def obstacles_among(nodes: list[Any]) -> list[Obstacle]:
    return [obstacle for obstacle in _OBSTACLES if any(map(obstacle.matches, nodes))]


def run_twice_differentiable(forward: Callable[[], Tensor]) -> Tensor:
    """Runs `forward`, and runs it again around any obstacle that it met.

    Avoiding them all beforehand would break checkpointing, whose replay must use the same kernels.
    """
    with ExitStack() as stack:
        # Nothing is compiled until dynamo is imported, which takes seconds.
        if "torch._dynamo" in sys.modules:
            stack.enter_context(_COMPILED.avoid())
        outputs = forward()
        # Only accelerators have the other obstacles.
        if not isinstance(outputs, Tensor) or outputs.is_cpu:
            return outputs
        met = obstacles_among(list(nodes_behind(outputs)))
        for obstacle in met:
            stack.enter_context(obstacle.avoid())
        return forward() if met else outputs
