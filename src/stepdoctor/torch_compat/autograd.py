"""The one walk of the autograd graph, and safe access to what its nodes saved."""

import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor

from stepdoctor.torch_compat import private
from stepdoctor.torch_compat.dispatch import no_modes
from stepdoctor.torch_compat.saved_tensors import plain_tensor

Node = Any
"""`torch.autograd.graph.Node`, most of whose attributes are made at run time."""

_SAVED_NAMES: dict[type, list[str]] = {}
_MOST_RESULTS = 10
"""No operator has more."""


class Graph:
    """Every node that backward would visit from some roots. Holds them: don't keep it."""

    def __init__(self, roots: Iterable[Tensor], known: Container[Node] = ()) -> None:
        """The walk stops short of the `known` nodes."""
        self.roots: list[Node] = [root.grad_fn for root in roots if root.grad_fn is not None]
        self.edges: dict[Node, list[Node | None]] = {}
        self.parent: dict[Node, tuple[Node, int]] = {}
        """One shortest way back to a root: the consumer, and which of its inputs this is."""
        self.leaves: dict[Node, Tensor] = {}
        pending, parent = list(self.roots), self.parent
        for node in pending:
            sources = self.edges[node] = []
            for index, (source, _) in enumerate(node.next_functions):
                sources.append(source)
                if source is None or source in parent or source in known:
                    continue
                parent[source] = node, index
                if type(source).__name__ == "AccumulateGrad":
                    self.leaves[source] = source.variable
                else:
                    pending.append(source)

    def in_order(self) -> list[Node]:
        """Each after those that it takes from: as one thread made them, if one did."""
        numbers = {node: sequence_number(node) for node in self.edges}
        if self._is_one_threads(numbers):
            return sorted(numbers, key=numbers.__getitem__)
        # Each thread counts by itself, so only the edges give the same order in every step.
        order: list[Node] = []
        pending: list[tuple[Node, Iterator[Node]]] = [(None, iter(self.roots))]
        while pending:
            for source in pending[-1][1]:
                if numbers.pop(source, None) is not None:
                    pending.append((source, iter(self.edges[source])))
                    break
            else:
                order.append(pending.pop()[0])
        return order[:-1]

    @property
    def has_several_threads(self) -> bool:
        """Its nodes were not all numbered by one thread, in the order of their use."""
        return not self._is_one_threads({node: sequence_number(node) for node in self.edges})

    def _is_one_threads(self, numbers: dict[Node, int]) -> bool:
        for node, sources in self.edges.items():
            number = numbers[node]
            for source in sources:
                if numbers.get(source, -1) > number:
                    return False
        return len(set(numbers.values())) == len(numbers)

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


def graph_leaves(roots: Iterable[Tensor]) -> list[Tensor]:
    """The tensors whose `.grad` a backward pass from these roots would write."""
    roots = list(roots)
    own = [root for root in roots if root.grad_fn is None and root.requires_grad]
    return [*own, *Graph(roots).leaves.values()]


def sequence_number(node: Node) -> int:
    """Counts the nodes that one thread has made."""
    return node._sequence_nr()  # type: ignore[no-any-return]


def output_metadata(node: Node) -> Any:
    """The `shape` and `dtype` of the first result of the node's forward call."""
    return node._input_metadata[0]


def saved_value(node: Node, name: str, *default: Any) -> Any:
    """An argument that the node saved. Unpacking a tensor checks it, and runs its hooks."""
    return getattr(node, f"_saved_{name}", *default)


def op_of(node: Node) -> str:
    """`log_softmax` for a `LogSoftmaxBackward0`."""
    return _op_named(type(node).__name__)


@cache
def _op_named(node_name: str) -> str:
    name = re.sub(r"Backward\d*$", "", node_name)
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


def function_class(node: Node) -> Any:
    """The custom `Function` that made the node, or None if torch's own code did."""
    return getattr(node, "_forward_cls", None)


def raw_saved(node: Node) -> Iterator[tuple[str, Any]]:
    """A built-in node's `SavedTensor`s by name."""
    if function_class(node):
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
        if (tensor := plain_tensor(raw)) is not None:
            tensors[name] = tensor
    return tensors


@cache
def further_results(op: str) -> frozenset[str]:
    """The names under which an operator's node may save results other than its first."""
    names = {f"result{index}" for index in range(1, _MOST_RESULTS)}
    for name in (f"{start}{op}{end}" for start in ("", "_") for end in ("", "_forward")):
        for schema in torch._C._jit_get_schemas_for_operator(f"aten::{name}"):
            given = {argument.name for argument in schema.arguments if not argument.is_out}
            names |= {result.name for result in schema.returns[1:]} - given
    return frozenset(names)


def saved_for_backward(node: Node) -> Iterator[Tensor]:
    """As `saved`, with what a custom `Function` has saved."""
    yield from saved(node).values()
    if function_class(node):
        try:
            kept = node._raw_saved_tensors
        except RuntimeError:  # Backward has freed them.
            return
        yield from (tensor for tensor in map(plain_tensor, kept) if tensor is not None)


def leaf_hooks(leaf: Tensor) -> tuple[Any, Any]:
    """The dicts of hooks that run before and after its gradient is accumulated, or None."""
    return leaf._backward_hooks, leaf._post_accumulate_grad_hooks


def node_hooks(node: Any) -> list[Any]:
    """A new hook joins the dict of those that Python has registered on the node already."""
    with node.register_hook(print) as after, node.register_prehook(print) as before:
        hooks = [*after.hooks_dict_ref().values(), *before.hooks_dict_ref().values()]
    return [hook for hook in hooks if hook is not print]


def drain_engine() -> None:
    """Free the other branches of a failed backward pass.

    The CPU's engine leaves them in its queue, with their saved tensors, until the next pass.
    """
    if private.graph_task_id() == -1 and not private.in_func_transform():
        with no_modes(), torch.inference_mode(False):
            leaf = torch.zeros((), device="cpu", requires_grad=True)
            options = {"allow_unreachable": True, "accumulate_grad": True}
            private.engine.run_backward((leaf,), (leaf.detach(),), False, False, (), **options)


def autograd_role(tensor: Tensor) -> Literal["constant", "leaf", "computed"]:
    """Its part in the graph. Asking a view for `grad_fn` may rebuild that, or raise."""
    if not tensor.requires_grad:
        return "constant"
    if tensor._base is not None and tensor._base.requires_grad:
        # A view taken under no_grad claims to require a gradient, and passes none on.
        was_tracked = private.view_creation_mode(tensor).name != "NO_GRAD_MODE"
        return "computed" if was_tracked else "constant"
    return "leaf" if tensor.is_leaf else "computed"
