"""Listens to backward calls: the pulse of the loss, and in inspected steps where gradients go."""

import math
import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stepdoctor.facts import Backward, BadNumber, Stack, Value
from stepdoctor.facts.lineage import graph_of
from stepdoctor.observe import first_bad, hazards, measures
from stepdoctor.observe.bad_numbers import BadNumbers
from stepdoctor.observe.census import Census
from stepdoctor.observe.clock import Clock
from stepdoctor.observe.express import Form
from stepdoctor.observe.flow import Flow
from stepdoctor.observe.graph import Graph, Node
from stepdoctor.observe.history import History
from stepdoctor.observe.outlines import Outlines, Position
from stepdoctor.observe.reader import Reader
from stepdoctor.observe.recorder import next_node_number
from stepdoctor.observe.scaling import Scaling
from stepdoctor.observe.scene import Scene
from stepdoctor.patching.frames import user_frames
from stepdoctor.patching.patches import never_compile

_PART = "backward"
_LONGEST_BACKLOG = 256
_FEW_NODES = 500
"""Up to this size a traced graph has every node hooked; above it, only on suspicion."""
_MOST_HOOKED_NODES = 20_000


@dataclass(slots=True)
class _Call:
    """One backward call, while it runs."""

    event: Backward
    roots: list[Tensor]
    graph: Graph | None = None
    flow: Flow | None = None
    measured: list[Tensor] = field(default_factory=list)
    has_bad_loss: bool = False


class Backwards:
    def __init__(
        self,
        scene: Scene,
        clock: Clock,
        census: Census,
        bad_numbers: BadNumbers,
        outlines: Outlines,
        history: History,
        reader: Reader,
        scaling: Scaling,
        in_closure: Callable[[], bool],
        on_failure: Callable[[Exception, list[Tensor], Any], None],
    ) -> None:
        self._scene = scene
        self._clock = clock
        self._census = census
        self._bad_numbers = bad_numbers
        self._outlines = outlines
        self._history = history
        self._reader = reader
        self._scaling = scaling
        self._in_closure = in_closure
        self._on_failure = on_failure
        self._hazards = hazards.Hazards(self._note_graph)
        self._is_running = False
        self.graph: Graph | None = None
        """The graph of a traced call that is about to run."""
        self.previous: Backward | None = None
        self.nodes_at_previous = 0
        """Nodes with a lower number were made before the previous call."""

        # Both: the method's own dispatch to the mode would leave us unable to take the mode off.
        scene.patches.wrap(Tensor, "backward", self._around_backward)
        scene.patches.wrap(torch.autograd, "backward", self._around_backward)
        scene.patches.wrap(torch.autograd, "grad", self._around_grad)

    @never_compile
    def _around_backward(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        scene = self._scene
        if self._is_running:
            return original(*args, **kwargs)
        form = None
        if len(args) == 1 and not kwargs and not scene.pauses and type(args[0]) is Tensor:
            caller = sys._getframe(2)
            form = id(caller.f_code), caller.f_lasti, next_node_number() - self.nodes_at_previous
            stack = scene.express.forms.get(form) if scene.express.steps_left else None
            is_like_before = stack and not args[0].is_leaf and args[0].numel() == 1
            if stack and is_like_before and math.isfinite(loss := args[0].item()):
                return self._run_express(original, args[0], stack, loss)
        if not scene.is_listening():
            scene.follow_thread(may_move=self.previous is None)
            if not scene.is_listening():
                return original(*args, **kwargs)
        self._is_running = True
        scene.pauses += 1
        call = None
        try:
            call = scene.run(_PART, self._before, args, kwargs, form)
            result = original(*args, **kwargs)
        except Exception as error:
            if call is not None:
                if call.flow and call.flow.spoilt and torch.is_anomaly_enabled():
                    scene.run(_PART, self._blame, call, *call.flow.spoilt)
                seed = (
                    args[1] if len(args) > 1 else kwargs.get("gradient", kwargs.get("grad_tensors"))
                )
                scene.run("post-mortem", self._on_failure, error, call.roots, seed)
            raise
        finally:
            self._is_running = False
            scene.pauses -= 1
            if call is not None and call.flow is not None:
                call.flow.release()
        scene.run(_PART, self._after, call)
        return result

    def _run_express(
        self, original: Callable[..., Any], root: Tensor, stack: Stack, loss: float
    ) -> None:
        self._is_running = True
        try:
            original(root)
        except Exception as error:
            self._scene.run("post-mortem", self._on_failure, error, [root], None)
            raise
        finally:
            self._is_running = False
        self.nodes_at_previous = next_node_number()
        self._scene.express.backlog.append((self._after_express, stack, loss))
        if len(self._scene.express.backlog) > _LONGEST_BACKLOG:
            self._scene.run(_PART, self._scene.express.catch_up)

    def _after_express(self, stack: Stack, loss: float) -> None:
        self.previous = Backward(self._scene.step, stack, loss)
        if self._history.current.loss is None:
            self._history.current.loss = loss
        self._scene.emit("backward", self.previous)
        self._clock.after_backward(scaled=False)

    def _before(self, args: Any, kwargs: Any, direct: Form | None) -> _Call:
        scene = self._scene
        given = args[0] if args else kwargs.get("tensors")
        roots = [given] if isinstance(given, Tensor) else list(measures.tensors_in(given))
        event = Backward(
            scene.step, scene.places.here(3 if scene.traced else 1), in_closure=self._in_closure()
        )
        call = _Call(event, roots)
        if not roots or torch._C._are_functorch_transforms_active():
            return call
        if self._bad_numbers.pending:
            self._bad_numbers.after_update(None)
        loss = self._scaling.take_unscaled()
        event.scaled = loss is not None
        is_on_device = self._read_loss(roots[0] if loss is None else loss, call)
        if self._clock.is_inspecting:
            event.create_graph = bool(args[3] if len(args) > 3 else kwargs.get("create_graph"))
            event.in_anomaly_mode = torch.is_anomaly_enabled()
            self._inspect(call)
        if roots[0].grad_fn is not None and not self._bad_numbers.is_spoilt:
            form = id(event.place), next_node_number() - self.nodes_at_previous
            suspects = self._hazards.find(roots[0], form, call.graph)
            if suspects and call.flow is None:
                self._hook_hazards(call, suspects, is_on_device)
            is_plain = event.loss is not None and not (
                suspects or is_on_device or event.scaled or event.in_closure
            )
            calls = (
                user_frames(1) if direct and is_plain and direct not in scene.express.forms else ()
            )
            if direct and calls and (id(calls[0][0]), calls[0][1]) == direct[:2]:
                scene.express.admit(direct, event.stack[:1])
        elif roots[0].requires_grad and roots[0].is_leaf:
            self._note_graph("none")
        if self.previous is None or self.previous.stack[:1] != event.stack[:1]:
            scene.notice(("backward", event.place), steps=2)
        return call

    def _read_loss(self, loss: Tensor, call: _Call) -> bool:
        """Read a scalar loss, if this step may. True if it is on a device."""
        with torch._C.DisableTorchFunctionSubclass():
            is_on_device = not loss.is_cpu
            is_plain_cpu = type(loss) is Tensor and not is_on_device and loss.is_floating_point()
            if loss.numel() != 1 or not (is_plain_cpu or measures.is_readable(loss)):
                return is_on_device
            if is_on_device and self._reader.has_read and not self._scene.inspected:
                self._reader.later([loss.detach()], partial(self._judge_late_loss, call.event))
                return True
            number = call.event.loss = self._reader.now(loss)
        if self._history.current.loss is None:
            self._history.current.loss = number
        if not math.isfinite(number):
            call.has_bad_loss = True
            self._scene.audience.tell("bad_loss", call.event)
            self._bad_numbers.bad_loss(loss, call.event.stack)
        return is_on_device

    def _judge_late_loss(self, event: Backward, numbers: list[float]) -> None:
        if not math.isfinite(numbers[0]):
            unexplained = BadNumber(event.step, event.stack, "unknown")
            self._bad_numbers.bad_gradient(unexplained, is_overflow_of_scale=False)

    def _inspect(self, call: _Call) -> None:
        scene, event = self._scene, call.event
        graph = call.graph = Graph(call.roots)
        reached = [
            *graph.leaves.values(),
            *(r for r in call.roots if r.is_leaf and r.requires_grad),
        ]
        event.reached = [scene.registry.weight(tensor) for tensor in reached]
        # A reentrant checkpoint hides its weights from the walk, and still gives them gradients.
        known = set(event.reached)
        others = [t for t, w in scene.registry.weights.items() if w.optimized and w not in known]
        call.measured = reached + others
        event.before = self._census.gradients(call.measured)
        if self._clock.leader is None or not all(weight.optimized for weight in event.reached):
            event.weights_changed = self._census.compare(reached)
        self._outlines.learn(graph)
        if scene.trace.values and "trace" not in scene.failed:
            site = Value("backward", event.stack, scene.step)
            event.root = scene.recorder.value_of(call.roots[0], site)
            scene.registry.survey()
            self.graph = graph
            scene.audience.tell("loss", event)
            self.graph = None
        has_suspect = any(weight.gradient == 0 for weight in event.reached)
        is_needed = has_suspect or scene.schedule.is_asked_for(scene.step)
        limit = _MOST_HOOKED_NODES if is_needed else _FEW_NODES
        if len(graph.edges) <= limit and not measures.is_capturing():
            call.flow = self._new_flow(call)
            for node in graph.edges:
                call.flow.hook(node, call.flow.look_closely)

    def _note_graph(self, kind: Hashable) -> None:
        """Trace a graph of a new kind, to learn its lines before one of them goes bad."""
        self._scene.notice(("graph", kind))

    def _new_flow(self, call: _Call) -> Flow:
        roots = call.roots

        def search_forward() -> BadNumber:
            return first_bad.from_graph(Graph(roots), self._outlines, BadNumber(0, (), "unknown"))

        return Flow(partial(self._scene.fail, "gradient flow"), search_forward)

    def _hook_hazards(
        self, call: _Call, suspects: list[tuple[Node, Position]], is_on_device: bool
    ) -> None:
        if type(call.roots[0]) is not Tensor or measures.is_capturing():
            return
        flow = call.flow = self._new_flow(call)
        for node, position in suspects:
            if is_on_device:
                spoilt = partial(self._blame_late, call.event, position)
                flow.hook(node, flow.glance_later, self._reader, spoilt)
            else:
                flow.hook(node, flow.glance)

    def _blame_late(self, event: Backward, position: Position, op: str) -> None:
        number = BadNumber(event.step, event.stack, "backward", op, self._outlines.at(position))
        self._bad_numbers.bad_gradient(number, is_overflow_of_scale=event.scaled)

    def _after(self, call: _Call | None) -> None:
        if call is None:
            return
        event = call.event
        if call.flow and call.flow.spoilt and not call.has_bad_loss:
            self._blame(call, *call.flow.spoilt)
        if call.measured:
            self._measure_effect(call)
        if self._bad_numbers.pending:
            self._bad_numbers.after_backward(has_optimizer=bool(self._clock.optimizers))
        self.previous, self.nodes_at_previous = event, next_node_number()
        self._scene.emit("backward", event)
        if call.measured:
            self._scene.audience.tell("gradients", event)
        if event.root is not None:
            self._scene.recorder.latest_loss = event.root
            for value in graph_of(event.root):
                value.backpropagated = value.weight is None
        self._clock.after_backward(scaled=event.scaled)

    def _blame(self, call: _Call, node: Node, number: BadNumber) -> None:
        graph = call.graph or Graph(call.roots)
        number.step, number.stack = call.event.step, call.event.stack
        if number.phase == "backward":
            number.value = self._outlines.maker(node, graph)
        if selection := hazards.selection_after(node, graph):
            number.hidden_by = self._outlines.maker(selection, graph)
        is_singular = 0 in number.example or any(map(math.isnan, number.example))
        is_fault = number.phase != "backward" or (is_singular and hazards.is_hazard(node, graph))
        is_overflow = call.event.scaled and not is_fault
        self._bad_numbers.bad_gradient(number, is_overflow_of_scale=is_overflow)

    def _measure_effect(self, call: _Call) -> None:
        event, graph, registry = call.event, call.graph, self._scene.registry
        assert graph is not None and event.reached is not None
        event.after = self._census.gradients(call.measured)
        known = set(event.reached)
        changed = [
            w for w, norm in event.after.items() if norm is not None and norm != event.before[w]
        ]
        event.reached += [weight for weight in changed if weight not in known]
        for weight in event.reached:
            if not weight.optimized:
                weight.gradient = event.after.get(weight)
                if weight.is_parameter and weight.gradient and len(registry.outsiders) < 2_000:
                    registry.outsiders.setdefault(weight, event)
        if call.flow is not None:
            starved = {
                node: weight
                for node, tensor in graph.leaves.items()
                if event.after.get(weight := registry.weight(tensor)) == 0
            }
            for leaf, node in (call.flow.killers(graph, list(starved)) if starved else {}).items():
                if killer := self._scene.recorder.maker_of(node._sequence_nr()):
                    starved[leaf].killer, starved[leaf].loss_when_killed = killer, event.loss

    @never_compile
    def _around_grad(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        scene = self._scene
        if self._is_running or not scene.traced or not scene.is_listening():
            return original(*args, **kwargs)
        self._is_running = True
        first_node = next_node_number()
        try:
            result = scene.unheard(original, args, kwargs)
        except Exception as error:
            roots = list(measures.tensors_in(args[0] if args else kwargs.get("outputs")))
            seed = args[2] if len(args) > 2 else kwargs.get("grad_outputs")
            scene.run("post-mortem", self._on_failure, error, roots, seed)
            raise
        finally:
            self._is_running = False
        if scene.tracer.is_recording():
            arguments = ("autograd.grad", False, args, kwargs, result, sys._getframe(), first_node)
            scene.run("trace", scene.tracer.record, *arguments)
        return result
