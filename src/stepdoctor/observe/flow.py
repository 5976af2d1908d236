"""Hooks on autograd nodes that see where a gradient turns to zero, or to NaN."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from stepdoctor.facts import BadNumber
from stepdoctor.observe import first_bad, measures
from stepdoctor.observe.graph import Graph, Node, op_of, saved
from stepdoctor.observe.hazards import ELEMENTWISE
from stepdoctor.observe.reader import Reader
from stepdoctor.patching.patches import never_compile_within

_Gradients = tuple[Tensor | None, ...]


class Flow:
    """The hooks of one backward call."""

    def __init__(
        self, fail: Callable[[Exception], None], search_forward: Callable[[], BadNumber]
    ) -> None:
        self._fail = fail
        self._search_forward = search_forward
        self._handles: list[Any] = []
        self._passed: dict[Node, list[bool]] = {}
        """For each input of each node: did any gradient go that way?"""
        self.spoilt: tuple[Node, BadNumber] | None = None

    def hook(self, node: Node, look: Callable[..., None], *context: Any) -> None:
        self._handles.append(node.register_hook(partial(self._safely, look, node, *context)))

    @never_compile_within
    def _safely(self, look: Callable[..., None], *args: Any) -> None:
        try:
            look(*args)
        except Exception as error:
            self._fail(error)

    @never_compile_within
    def release(self) -> None:
        for handle in self._handles:
            handle.remove()

    def look_closely(self, node: Node, sent: _Gradients, received: _Gradients) -> None:
        spans = [(0.0, 0.0) if grad is None else measures.span(grad) for grad in sent]
        self._passed[node] = [span != (0, 0) for span in spans]
        if any(end is not None and not math.isfinite(end) for span in spans for end in span):
            self._note_bad(node, sent, received)

    def glance(self, node: Node, sent: _Gradients, received: _Gradients) -> None:
        for grad in sent:
            # A sum may overflow where no element does; `_note_bad` looks properly.
            if grad is not None and not math.isfinite(grad.detach().sum().item()):
                self._note_bad(node, sent, received)

    @staticmethod
    def glance_later(
        node: Node,
        reader: Reader,
        spoilt: Callable[[str], None],
        sent: _Gradients,
        received: _Gradients,
    ) -> None:
        """As `glance`, without making the host wait for the device."""
        sums = [grad.detach().sum() for grad in (received[0], *sent) if grad is not None]
        op = op_of(node)

        def judge(numbers: list[float]) -> None:
            if math.isfinite(numbers[0]) and not all(map(math.isfinite, numbers)):
                spoilt(op)

        if received[0] is not None:
            reader.later(sums, judge)

    def _note_bad(self, node: Node, sent: _Gradients, received: _Gradients) -> None:
        bad = next((g for g in sent if g is not None and not measures.is_finite(g)), None)
        if self.spoilt or bad is None:
            return
        if any(math.isnan(measures.span(tensor)[1] or 0) for tensor in saved(node).values()):
            # The forward pass had a NaN that the loss ignored. What came before is not freed yet.
            number = self._search_forward()
            if number.phase == "forward" or op_of(node) not in ELEMENTWISE:
                self.spoilt = node, number
                return
        if not all(measures.is_finite(g) for g in received if g is not None):
            return
        number = BadNumber(0, (), "backward", op_of(node))
        number.result = first_bad.name_of(*measures.span(bad))
        with measures.quietly():
            operands = first_bad.operands_of(node)
            if not operands and "result" in saved(node):
                operands = {"result": saved(node)["result"]}
            first_bad.describe_operands(number, operands, bad.detach())
        self.spoilt = node, number

    def killers(self, graph: Graph, leaves: list[Node]) -> dict[Node, Node]:
        """For leaves that got only zeros: the node above that got more, and passed none on."""
        consumers = graph.consumers()

        def received(node: Node) -> bool:
            sent = (self._passed.get(user, ())[i : i + 1] for user, i in consumers.get(node, ()))
            return node in graph.roots or any(map(any, sent))

        nearest: dict[Node, Node] = {}
        for node in graph.as_backward_runs():
            if received(node):
                continue
            above = [
                user if received(user) else nearest.get(user) for user, _ in consumers.get(node, ())
            ]
            if found := [killer for killer in above if killer is not None]:
                nearest[node] = found[0]
        return {leaf: nearest[leaf] for leaf in leaves if leaf in nearest}
