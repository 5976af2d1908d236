"""The loss under audit: its arguments, which of them are trained, and one call of it."""

import dis
import inspect
import math
import traceback
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stepdoctor.audit.arguments import Argument, Inputs, Result, listed
from stepdoctor.audit.containers import Container
from stepdoctor.audit.domains import domain_of, is_plain
from stepdoctor.audit.model_outputs import find_outputs, reachable_domain, replaced_outputs
from stepdoctor.audit.state_guard import CaptureRecorder, StateGuard, can_restore
from stepdoctor.facts import Location
from stepdoctor.observe.core import Locations
from stepdoctor.patching.frames import internal_work, is_users_file
from stepdoctor.patching.saved_state import write_back
from stepdoctor.torch_compat import private
from stepdoctor.torch_compat.autograd import Graph, graph_leaves
from stepdoctor.torch_compat.pytree import (
    keystr,
    tree_flatten_with_path,
    tree_leaves,
    tree_unflatten,
)

NUDGE = 0.05
"""Of an argument's spread: enough to move the example off any tie or kink."""
_SEEDS_PER_TRIAL = 64
"""So that each argument has noise of its own."""
_MOST_OUTPUTS = 6
"""A loop over time steps may call its model hundreds of times."""


class LossUnderTest:
    """A loss with its example, which can be called on other inputs."""

    def __init__(
        self,
        loss: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        state_guard: StateGuard,
    ) -> None:
        # Undo `torch.compile`, which hides lines.
        if not isinstance(loss, nn.Module):
            loss = getattr(loss, private.UNCOMPILED_FUNCTION, loss)
        loss = getattr(loss, private.UNCOMPILED_MODULE, loss)
        function = loss.forward if isinstance(loss, nn.Module) else loss
        self._loss, self.state_guard = loss, state_guard
        self.untried: dict[str, str] = {}
        """What the audit could not try, each with its code in the report."""
        paths, self._layout = tree_flatten_with_path((args, kwargs))
        self._parts = [part for _, part in paths]
        self._containers: dict[int, Container] = {}
        self.names = dict[int, str]()
        """By id, those of all arguments, tensors or not."""
        self.arguments: list[Argument] = []
        self.outputs: list[Argument] = []
        """Of the models that the loss runs."""
        self.own_parameters: list[Argument] = []
        """Those that belong to no model, such as a learnt temperature."""
        names = dict(enumerate(parameter_names(function)))
        for position, ((_, key, *inner), part) in enumerate(paths):
            index = getattr(key, "idx", 0)
            name = getattr(key, "key", None) or names.get(index, f"argument {index + 1}")
            self._add_argument(name + keystr(tuple(inner)), position, part)
        state_guard.keep(getattr(loss, "__self__", loss))
        self.returns_at = returns_at(function)
        self.takes_gradients = False
        self.captured: dict[int, Tensor] = {}
        """By id, the tensors that the loss reads and does not make: parameters and constants."""
        self._differentiated: set[int] = set()
        """The ids of those that it used with gradients on."""
        self._passed: dict[Argument, Tensor] = {}
        self._read: list[Argument] = []
        """The arguments that it is seen to use."""
        self._find_captured()
        linked = [argument.given for argument in self.arguments if argument.is_linked]
        leaves = {id(leaf): leaf for leaf in graph_leaves([*self.captured.values(), *linked])}
        self.parameters = [leaf for key, leaf in leaves.items() if key not in map(id, linked)]
        """What is trained beside the arguments: the weights of the modules that the loss runs."""
        if not any(argument.is_trained for argument in self.arguments):
            self._choose_trained()
        for a in self.arguments:
            if not a.is_linked:
                a.domain = domain_of(a.name, a.example, is_trained=a.is_trained)
        self.models: list[nn.Module] = []
        self._find_models()

    def _add_argument(self, name: str, position: int, part: object) -> None:
        self.names[id(part)] = name
        tensors = {"": part} if isinstance(part, Tensor) else {}
        if not tensors:
            self.state_guard.keep(part)
            if (container := Container(part)).tensors and container.can_be_copied():
                self._containers[position], tensors = container, container.tensors
            elif container.tensors or hasattr(type(part), "__array_interface__"):
                self.untried[f"other values of `{name}`, a {type(part).__name__}"] = "argument"
        for path, tensor in tensors.items():
            self.state_guard.keep_device(tensor.device)
            self.arguments.append(Argument(name + path, position, tensor, tensor.requires_grad))

    def _find_models(self) -> None:
        try:
            self.models, outputs = find_outputs(lambda: self.call(self.leaves({})), self._loss)
        except Exception:  # The example's own run reports it.
            return
        for output in outputs:
            module, number, path = output.sites[0]
            call = self.names.get(id(module), type(module).__name__) + "(...)" + path
            name = call if number == 1 else f"{call}, call {number}"
            position = len(self._parts) + len(self.outputs)
            argument = Argument(name, position, output.numbers, output.node is not None)
            argument.domain, argument.sites = reachable_domain(output), output.sites
            self.outputs.append(argument)
        if more := [a for a in self.outputs[_MOST_OUTPUTS:] if a.is_trained]:
            self.untried[f"other values of {listed(more[:1])}, and of later outputs"] = "outputs"
        del self.outputs[_MOST_OUTPUTS:]
        for a in self.arguments if self.outputs else ():
            # A model takes no other dtype than its own.
            is_float = a.given.is_floating_point()
            if is_float and (error := self.run({a: a.example.double()}, backward=False).error):
                frames = traceback.walk_tb(error.__traceback__)
                selves = {id(frame.f_locals.get("self")) for frame, _ in frames}
                a.feeds_model = any(id(part) in selves for m in self.models for part in m.modules())
        # A change to a parameter would not reach a tensor that was computed from it before.
        computed = graph_leaves(t for t in self.captured.values() if not t.is_leaf)
        others = {
            *map(id, computed),
            *(id(a.given) for a in self.arguments),
            *(id(p) for m in self.models for p in m.parameters()),
        }
        owner = getattr(self._loss, "__self__", self._loss)
        named = owner.named_parameters() if isinstance(owner, nn.Module) else ()
        names = {id(parameter): name for name, parameter in named} | self.names
        for parameter in self.parameters if not any(a.is_linked for a in self.arguments) else ():
            if id(parameter) not in others and can_restore(parameter):
                name = names.get(id(parameter), f"a tensor of shape {tuple(parameter.shape)}")
                example = parameter.detach().clone()
                argument = Argument(name, 0, example, is_trained=True, parameter=parameter)
                argument.domain = domain_of(name, example, is_trained=True)
                self.own_parameters.append(argument)

    def _find_captured(self) -> None:
        earlier, failed = self._record_captures()
        if failed or self.takes_gradients:
            self._link(all_computed=failed)
            earlier |= self._record_captures()[0]
        # What `Variable` or `from_numpy` makes looks captured too, but only once.
        self.captured = {key: t for key, t in self._record_captures()[0].items() if key in earlier}

    def _choose_trained(self) -> None:
        floats = [a for a in self._read or self.arguments if a.given.is_floating_point()]
        chosen = [a for a in floats if a.is_prediction]
        tracked = (tensor for tensor in self.captured.values() if tensor.requires_grad)
        if not any(id(tensor) in self._differentiated or tensor.grad_fn for tensor in tracked):
            chosen = chosen or [a for a in floats if not a.is_target] or floats
        for argument in chosen[:1]:
            argument.is_trained = True
            others = [a for a in floats if a is not argument and not a.is_target and a.given.dim()]
            if others and len(floats) > 2:  # Of two, the other is the target.
                untried = (
                    f"the gradient for {listed(others)}: set `requires_grad` to have it checked"
                )
                self.untried[untried] = "untrained"

    def _record_captures(self) -> tuple[dict[int, Tensor], bool]:
        """Run the example once: what the loss captures, and whether it raises."""
        leaves, before, failed = self.leaves({}), self.state_guard.backward_calls, True
        recorder = CaptureRecorder(self.state_guard, leaves.values())
        with suppress(Exception), recorder:
            self.call(leaves)
            failed = False
        self._read = [a for a, tensor in self._passed.items() if recorder.has_read(tensor)]
        self.takes_gradients = self.state_guard.backward_calls > before
        self._differentiated |= recorder.differentiated
        return recorder.captured, failed

    def _link(self, *, all_computed: bool) -> None:
        """Keep the graph between arguments, as from `inputs` to `scores`."""
        for output in (a for a in self.arguments if a.given.grad_fn is not None):
            graph = Graph([output.given])
            for other in self.arguments:
                is_leaf = any(other.given is leaf for leaf in graph.leaves.values())
                if other is not output and (is_leaf or other.given.grad_fn in graph.edges):
                    output.is_linked = other.is_linked = True
            output.is_linked |= all_computed
        for argument in self.arguments:
            if argument.is_linked:
                self.state_guard.keep(argument.given)
                self.state_guard.gradients.hold(graph_leaves([argument.given]))

    def leaves(self, inputs: Inputs) -> dict[Argument, Tensor]:
        """Fresh copies, which the loss may change."""
        replaced = [a for a in [*self.outputs, *self.own_parameters] if a in inputs]
        return {
            a: a.given
            if a.is_linked
            else inputs.get(a, a.given).detach().clone().requires_grad_(a.is_trained)
            for a in [*self.arguments, *replaced]
        }

    def trained(self, leaves: Inputs) -> list[Tensor]:
        return [t for a, t in leaves.items() if a.is_trained and t.is_leaf] + self.parameters

    def call(self, leaves: Inputs, *, flat: bool = False) -> Tensor:
        """The loss as one number. With `flat`, the gradients that it takes for itself are zero."""
        with internal_work():
            self.state_guard.reset()
            for argument, leaf in leaves.items():
                if argument.parameter is not None:
                    write_back(argument.parameter, leaf.detach())
        parts, self._passed = self._parts.copy(), {}
        for argument in self.arguments:
            # A model's output may be changed in place, where a leaf may not.
            with private.no_torch_function():  # Or it would count as captured by the loss.
                was_leaf = argument.given.is_leaf and argument.given.requires_grad
            is_as_given, leaf = argument.is_linked or was_leaf, leaves[argument]
            parts[argument.position] = self._passed[argument] = (
                leaf if is_as_given else leaf.clone()
            )
        for position, container in self._containers.items():
            inside = {id(a.given): t for a, t in self._passed.items() if a.position == position}
            parts[position] = container.copy_with(inside)
        args, kwargs = tree_unflatten(parts, self._layout)
        outputs = {site: leaf for a, leaf in leaves.items() for site in a.sites}
        self.state_guard.is_flattened = flat
        try:
            with replaced_outputs(outputs) if outputs else nullcontext():
                return _as_scalar(self._loss(*args, **kwargs))
        finally:
            self.state_guard.is_flattened = False

    def run(self, inputs: Inputs, *, flat: bool = False, backward: bool = True) -> Result:
        leaves = self.leaves(inputs)
        try:
            loss = self.call(leaves, flat=flat)
            if backward and loss.requires_grad:
                loss.backward()
        except Exception as error:
            return Result(error=error)
        found = [t.grad for t in self.trained(leaves) if t.grad is not None and t.grad.numel()]
        peaks = [(g if is_plain(g) else g.abs().sum()).abs().max().item() for g in found]
        gradients = {a: (t if a.parameter is None else a.parameter) for a, t in leaves.items()}
        return Result(
            loss.item(),
            loss.dtype,
            {a: t.grad for a, t in gradients.items() if not a.is_linked and t.grad is not None},
            math.nan if any(map(math.isnan, peaks)) else max(peaks, default=0.0),
            bool(found),
        )

    @property
    def free(self) -> list[Argument]:
        """The arguments whose numbers can be varied by degrees."""
        return [a for a in [*self.outputs, *self.arguments] if a.domain.is_continuous]

    @property
    def moved(self) -> list[Argument]:
        """Those of them that training would change."""
        return [a for a in self.free if a.is_trained] or self.free[:1]

    def perturbed(
        self, seed: int, strength: float = NUDGE, arguments: list[Argument] | None = None
    ) -> dict[Argument, Tensor]:
        varied = self.moved if arguments is None else arguments
        seeds = {a: _SEEDS_PER_TRIAL * seed + index for index, a in enumerate(varied)}
        return {a: a.domain.perturbed(a.example, seeds[a], strength) for a in seeds}

    def cast(self, inputs: Inputs, dtype: torch.dtype) -> dict[Argument, Tensor]:
        """A model keeps its dtype, as under autocast: its outputs are cast, and not its inputs."""
        floats = [a for a in self.arguments if a.given.is_floating_point() and not a.feeds_model]
        outputs = [a for a in self.outputs if a in inputs]
        return {**inputs, **{a: inputs.get(a, a.example).to(dtype) for a in [*outputs, *floats]}}


def returns_at(function: Any) -> Location | None:
    """The last `return` of a function that the user wrote."""
    function = inspect.unwrap(function.func if isinstance(function, partial) else function)
    code = getattr(function, "__code__", None)
    if code is None or not is_users_file(code.co_filename, function.__module__ or ""):
        return None
    offsets = [step.offset for step in dis.get_instructions(code) if "RETURN_" in step.opname]
    return Locations().location(code, offsets[-1]) if offsets else None


def parameter_names(function: Callable[..., Any]) -> list[str]:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return []
    kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    return [name for name, parameter in signature.parameters.items() if parameter.kind in kinds]


def _as_scalar(result: Any) -> Tensor:
    if isinstance(result, Mapping):
        totals = [result[key] for key in ("loss", "total", "total_loss") if key in result]
        tensors = [value for value in result.values() if isinstance(value, Tensor)]
        terms = totals[:1] or [t for t in tensors if t.requires_grad] or tensors[:1]
        return torch.stack([_as_scalar(term) for term in terms]).sum()
    if isinstance(total := getattr(result, "loss", None), Tensor):
        result = total
    first = next(iter(tree_leaves(result)), None)
    if isinstance(first, Tensor):
        if not first.dim():
            return first
        return first.mean() if first.is_floating_point() else first.sum()
    if not hasattr(first, "__float__"):
        raise TypeError(f"a loss must return a tensor, not {type(first).__name__}")
    return torch.as_tensor(first).sum()
