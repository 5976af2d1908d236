"""Finds the few nodes whose derivative can be infinite or NaN while the loss is finite.

A gradient that turns NaN thousands of steps in can only be explained while backward still holds the
operands. Hooking every node would double a step's time, so only these are hooked, and the way to
them is remembered so that the graph need not be walked.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import islice

import torch
from torch import Tensor

from stepdoctor.observe.trace.controller import TraceController
from stepdoctor.observe.trace.graph_alignment import Position, positions_in
from stepdoctor.torch_compat.autograd import Graph, Node, op_of, output_metadata, saved, saved_value

_MOST_HOOKS, _MOST_ROUTES = 48, 256
"""These bound the cost of a step, and the memory for graphs that are never the same twice."""
_MOST_KINDS = 8
"""More singular nodes than this come of a longer loop, and not of other code."""
_NEAR = 4
"""A selection this few nodes after an operation is applied to its result."""

_SINGULAR_AT_ZERO = frozenset({"sqrt", "rsqrt", "log", "log2", "log10", "reciprocal"})
_SINGULAR = frozenset(
    {"exp", "expm1", "log1p", "acos", "asin", "acosh", "atanh", "atan2", "angle", "logit", "erfinv"}
    | {"xlogy", "lgamma", "digamma", "hypot", "logsumexp", "logaddexp", "cumprod", "std", "tan"}
    | {"linalg_eigh", "linalg_eig", "linalg_svd", "linalg_cholesky_ex", "linalg_qr", "linalg_det"}
)
_CLAMPS = ("ClampBackward1", "ClampMinBackward0")
SELECTIONS = frozenset({"where", "masked_fill", "index", "masked_select", "nan_to_num", "nansum"})
"""These drop a NaN from the result, but pass it a zero gradient, and 0 * NaN is NaN."""
ELEMENTWISE = frozenset(
    {"pow", "mul", "div", "abs", "mse_loss", "smooth_l1_loss", "huber_loss"}
    | {"binary_cross_entropy_with_logits"}
    | _SINGULAR_AT_ZERO
)
_NAN_WHEN_DROPPED = ELEMENTWISE | {"softmax", "log_softmax", "var"}
_AT_TIMES = _SINGULAR | _SINGULAR_AT_ZERO | {"div", "pow", "linalg_vector_norm"}
"""In a graph with no selection, `is_singular` is true of no others."""


@dataclass
class _Route:
    kind: Hashable
    """Differs between graphs that come from different code, not just from longer loops."""
    steps: list[tuple[int, int, type]] = field(default_factory=list)
    """From the root: an earlier step, which of its inputs to take, and the type of node there."""
    singular: list[tuple[int, Position]] = field(default_factory=list)
    """Which steps arrive at a singular node."""


def _is_kept_from_zero(node: Node | None) -> bool:
    """It adds a constant or clamps from below, in a type that does not round an epsilon away."""
    if node is None or output_metadata(node).dtype is torch.float16:
        return False
    op = op_of(node)
    if op == "add":
        return any(source is None for source, _ in node.next_functions)
    floor = saved_value(node, "min", None) if type(node).__name__ in _CLAMPS else None
    return isinstance(floor, int | float) and floor > 0


def _scales_by_constant(node: Node, sources: list[Node | None]) -> bool:
    other = saved(node).get("other")
    return sources[1:] in ([], [None]) and (other is None or other.dim() == 0)


def is_singular(node: Node, graph: Graph) -> bool:
    op, sources = op_of(node), graph.edges[node]
    if op in ("mul", "div") and _scales_by_constant(node, sources):
        return False
    if op in _SINGULAR or (op in _NAN_WHEN_DROPPED and selection_after(node, graph)):
        return True
    if op in _SINGULAR_AT_ZERO:
        return not _is_kept_from_zero(sources[0])
    if op == "div":
        divisor = sources[1]
        while divisor is not None and op_of(divisor) in ("sqrt", "expand"):
            divisor = graph.edges[divisor][0]
        return not _is_kept_from_zero(divisor)
    if type(node).__name__ == "PowBackward0":
        return bool(saved_value(node, "exponent") < 1) and not _is_kept_from_zero(sources[0])
    return op == "pow" or (op == "linalg_vector_norm" and saved_value(node, "ord") < 1)


def _is_masked_softmax(node: Node, graph: Graph) -> bool:
    """Its mask may differ by sample, and so one day hide a whole row that the loss ignores."""
    source = graph.edges[node][0] if op_of(node) == "softmax" else None
    if source not in graph.edges:
        return False
    if op_of(source) == "masked_fill":
        mask = saved(source).get("mask")
        is_square = mask is not None and mask.dim() > 1 and mask.numel() == mask.shape[-1] ** 2
        return not is_square  # One square for the whole batch is a causal mask.
    return op_of(source) in ("add", "baddbmm", "where") and None in graph.edges[source]


def selection_after(node: Node, graph: Graph) -> Node | None:
    for _ in range(_NEAR):
        if node not in graph.parent:
            return None
        node = graph.parent[node][0]
        if op_of(node) in SELECTIONS:
            return node
    return None


class SingularNodes:
    """Finds a graph's singular nodes by the route that led to them in an earlier graph."""

    def __init__(self, trace: TraceController) -> None:
        self._trace = trace
        self._routes: dict[Hashable, _Route] = {}
        self._ever_found = False

    def find(
        self, root: Tensor, key: Hashable, walked: Graph | None
    ) -> list[tuple[Node, Position]]:
        """The singular nodes under `root`. Graphs of the same `key` are probably alike."""
        route = self._routes.get(key)
        is_full = len(self._routes) >= _MOST_ROUTES
        if route is None and is_full and not self._ever_found:
            return []  # A graph that is never the same twice, and has never had one.
        found = None if route is None else _follow(root.grad_fn, route)
        if found is None:
            route = _plan(walked if walked and len(walked.roots) == 1 else Graph([root]))
            # To learn the lines of a new kind of graph before one of them gives NaN.
            self._trace.trace_if_new(("graph", route.kind))
            self._ever_found |= bool(route.singular)
            if not is_full:
                self._routes[key] = route
            found = _follow(root.grad_fn, route)
        return found or []


def _plan(graph: Graph) -> _Route:
    present = set(map(op_of, {type(node): node for node in graph.edges}.values()))
    suspects = _AT_TIMES | (_NAN_WHEN_DROPPED if present & SELECTIONS else set())
    nodes = [node for node in graph.edges if op_of(node) in suspects] if present & suspects else []
    singular = [node for node in nodes if is_singular(node, graph)][:_MOST_HOOKS]
    # A NaN in any attention layer but the last spreads to every position, and so to the loss.
    if "softmax" in present:
        singular += islice((node for node in graph.edges if _is_masked_softmax(node, graph)), 1)
    route = _Route((frozenset(map(type, graph.edges)), min(len(singular), _MOST_KINDS)))
    if not singular:
        return route
    route.steps.append((0, 0, type(graph.roots[0])))
    step_of = {graph.roots[0]: 0}
    positions = positions_in(graph)
    for target in dict.fromkeys(singular):
        path = [target]
        while path[-1] not in step_of:
            path.append(graph.parent[path[-1]][0])
        for node in reversed(path[:-1]):
            consumer, index = graph.parent[node]
            step_of[node] = len(route.steps)
            route.steps.append((step_of[consumer], index, type(node)))
        route.singular.append((step_of[target], positions[target]))
    return route


def _follow(root: Node, route: _Route) -> list[tuple[Node, Position]] | None:
    """The route's singular nodes in this graph, or None if the graph is different."""
    visited: list[Node] = []
    for earlier, index, kind in route.steps:
        sources = visited[earlier].next_functions if visited else ((root, 0),)
        if index >= len(sources) or type(sources[index][0]) is not kind:
            return None
        visited.append(sources[index][0])
    return [(visited[step], position) for step, position in route.singular]
