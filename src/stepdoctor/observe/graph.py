"""The one walk of the autograd graph, and safe access to what its nodes saved."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor

Node = Any
"""`torch.autograd.graph.Node`, most of whose attributes are made at run time."""

_SAVED_NAMES: dict[type, list[str]] = {}


class Graph:
    """Every node that backward would visit from some roots. Holds them: don't keep it."""

    def __init__(self, roots: Iterable[Tensor]) -> None:
        self.roots = [root.grad_fn for root in roots if root.grad_fn is not None]
        self.edges: dict[Node, list[Node | None]] = {}
        self.parent: dict[Node, tuple[Node, int]] = {}
        """One shortest way back to a root: the consumer, and which of its inputs this is."""
        self.leaves: dict[Node, Tensor] = {}
        pending = list(self.roots)
        for node in pending:
            self.edges[node] = [source for source, _ in node.next_functions]
            for index, source in enumerate(self.edges[node]):
                if source is None or source in self.parent:
                    continue
                self.parent[source] = node, index
                if type(source).__name__ == "AccumulateGrad":
                    self.leaves[source] = source.variable
                else:
                    pending.append(source)

    def in_order(self) -> list[Node]:
        """As the forward pass made them."""
        return sorted(self.edges, key=lambda node: node._sequence_nr())

    def as_backward_runs(self) -> list[Node]:
        """Leaves included, each after all of its consumers."""
        waiting = Counter(source for sources in self.edges.values() for source in sources)
        order = [root for root in self.roots if not waiting[root]]
        for node in order:
            for source in self.edges.get(node, ()):
                waiting[source] -= 1
                if source is not None and not waiting[source]:
                    order.append(source)
        return order

    def consumers(self) -> dict[Node, list[tuple[Node, int]]]:
        found: dict[Node, list[tuple[Node, int]]] = {}
        for node, sources in self.edges.items():
            for index, source in enumerate(sources):
                found.setdefault(source, []).append((node, index))
        return found


def op_of(node: Node) -> str:
    """`log_softmax` for a `LogSoftmaxBackward0`."""
    return _op_named(type(node).__name__)


@cache
def _op_named(node_name: str) -> str:
    name = re.sub(r"Backward\d*$", "", node_name)
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


def is_python(node: Node) -> bool:
    """A custom `Function`: its backward is somebody's Python code."""
    return hasattr(node, "_forward_cls")


def raw_saved(node: Node) -> Iterator[tuple[str, Any]]:
    """A built-in node's `SavedTensor`s by name."""
    if is_python(node):
        return
    if type(node) not in _SAVED_NAMES:
        names = [name for name in dir(node) if name.startswith("_raw_saved_")]
        _SAVED_NAMES[type(node)] = [name.removeprefix("_raw_saved_") for name in names]
    for name in _SAVED_NAMES[type(node)]:
        try:
            raw = getattr(node, f"_raw_saved_{name}")
        except RuntimeError:  # A list that an earlier backward freed.
            continue
        if not isinstance(raw, tuple | list):
            yield name, raw


def saved(node: Node) -> dict[str, Tensor]:
    """The tensors that a node saved, but none that a hook holds: unpacking those runs code."""
    tensors = {}
    for name, raw in raw_saved(node):
        if raw.unpack_hook is None and (tensor := raw.data) is not None:
            tensors[name] = tensor
    return tensors


def standing(tensor: Tensor) -> Literal["constant", "leaf", "computed"]:
    """Its part in the graph. Asking a view for `grad_fn` may rebuild that, or raise."""
    if not tensor.requires_grad:
        return "constant"
    if tensor._base is not None and tensor._base.requires_grad:
        # A view taken under no_grad claims to require a gradient, and passes none on.
        was_tracked = torch._C._autograd._get_creation_meta(tensor).name != "NO_GRAD_MODE"
        return "computed" if was_tracked else "constant"
    return "leaf" if tensor.is_leaf else "computed"
