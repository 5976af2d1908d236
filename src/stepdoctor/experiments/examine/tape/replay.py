"""Makes a tape's calls again, on copies of the weights and with one thing changed."""

import copy
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stepdoctor.experiments.examine.tape.layout import Layout
from stepdoctor.experiments.examine.tape.records import (
    Call,
    Clip,
    Data,
    Pass,
    Result,
    Site,
    Tape,
    Update,
    Weight,
    Write,
    mapped,
)

Values = dict[Any, Any]
"""What each call returned, and each `Data` as this trial has it."""
Options = dict[str, Any]
Rewrite = Callable[[Call, list[Any], Options], Any]
"""Gets a call's arguments, and gives its result."""


@dataclass(frozen=True, kw_only=True)
class Change:
    """What a trial does otherwise than the script. The default changes nothing."""

    sites: frozenset[Site] = frozenset()
    rewrite: Rewrite | None = None
    """Runs in place of the calls at `sites`."""
    is_preparation: bool = False
    """Those calls are on data alone."""
    inputs: Callable[[Tensor], Tensor] | None = None
    targets: Callable[[Tensor], Tensor] | None = None
    weights: Callable[[Weight, Tensor], Tensor] | None = None
    """Gives each weight's first numbers."""
    trains_all: bool = False
    options: Callable[[Update, int, Options], Options] | None = None
    """Gives what to change in the options of an optimizer's group, by its index."""
    limit: float | None = None
    """For clipping."""


class OutOfTime(Exception):
    """The error that ends a trial when the budget is spent."""


@dataclass
class Replay:
    """One training run on a tape."""

    tape: Tape
    layouts: dict[Pass, Layout]
    change: Change
    deadline: float
    holds_out: bool = True
    """Held-out rows get no gradient. Without this, the random draws are the script's too."""

    def __post_init__(self) -> None:
        self.weights = {weight: self._copy(weight) for weight in self.tape.weights}
        self._optimizers = {update: self._optimizer(update) for update in self.tape.updates}
        self._updates = Counter[Update]()
        self._shared: Values = {}
        self._prepared: dict[Call, bool] = {}
        self._set_up = self.tape.passes(1)[0].root.call.updates
        self.is_evaluating = False

    def _copy(self, weight: Weight) -> Tensor:
        assert weight.start is not None
        trains = weight.is_trainable or (
            self.change.trains_all and weight.start.is_floating_point()
        )
        start = self.change.weights(weight, weight.start) if self.change.weights else weight.start
        return nn.Parameter(start.to(weight.device, copy=True)) if trains else start

    def _optimizer(self, update: Update) -> torch.optim.Optimizer:
        """Its class may take any arguments, so its attributes are copied."""
        groups = [[w for w in group if w in self.weights] for group in update.groups]
        if self.change.trains_all and update is self.tape.updates[0]:
            held = {w for each in self.tape.updates for group in each.groups for w in group}
            groups[0] += [weight for weight in self.weights if weight not in held]
        optimizer = object.__new__(type(update.optimizer))
        for name, value in vars(update.optimizer).items():
            if name != "step":  # A scheduler has bound this to the original.
                vars(optimizer)[name] = type(value)() if name.endswith("_hooks") else value
        optimizer.param_groups = [{"params": [self.weights[w] for w in own]} for own in groups]
        states = {self.weights[w]: s for w, s in update.state.items() if w in self.weights}
        optimizer.state = defaultdict(dict, {p: copy.deepcopy(s) for p, s in states.items()})
        return optimizer

    def train(self, steps: int) -> list[float]:
        """The loss of each pass, up to the first that is not finite. A short tape is repeated."""
        losses = []
        for step in range(steps):
            if time.monotonic() > self.deadline:
                raise OutOfTime
            for action in self.tape.steps[step % len(self.tape.steps)]:
                match action:
                    case Weight():
                        self.weights[action].grad = None
                    case Pass():
                        loss = self.value(action.root, self.forward(action))
                        losses.append(loss.item())
                        if not math.isfinite(losses[-1]):
                            return losses
                        loss.backward()
                    case Write():
                        self.run(action.calls, {})
                    case Clip():
                        self._clip(action)
                    case Update():
                        self._update(action)
        return losses

    def _clip(self, clip: Clip) -> None:
        weights = [self.weights[weight] for weight in clip.weights if weight in self.weights]
        clip.function(weights, self.change.limit or clip.limit, *clip.options[0], **clip.options[1])

    def _update(self, update: Update) -> None:
        optimizer, count = self._optimizers[update], self._updates[update]
        self._updates[update] += 1
        recorded = update.options[min(count, len(update.options) - 1)]
        for index, (group, options) in enumerate(
            zip(optimizer.param_groups, recorded, strict=True)
        ):
            group |= options
            if self.change.options:
                group |= self.change.options(update, index, options)
        grads = (p.grad for p in self.weights.values() if p.grad is not None)
        if not self.tape.is_scaled or all(grad.isfinite().all() for grad in grads):
            optimizer.step()

    def forward(self, recorded: Pass, after: Callable[[Call, Any], Any] | None = None) -> Values:
        """`after` gets each call's result, and gives the one to go on with."""
        layout, change, values = self.layouts[recorded], self.change, Values()
        for data, convert in ((layout.input, change.inputs), (layout.target, change.targets)):
            if data and convert:
                values[data] = convert(data.tensor).to(data.device)

        def hold_out(call: Call, result: Any) -> Any:
            if call not in layout.heads or self.is_evaluating:
                return result
            return each_tensor(result, lambda t: t.detach().where(layout.mask(t), t))

        after = after or (hold_out if self.holds_out else None)
        fill = partial(self._fill, values, layout.has_writes)
        for call in recorded.calls:
            result = self._make(call, fill)
            values[call] = after(call, result) if after else result
            for spent in layout.last_uses.get(call, ()):
                del values[spent]
        return values

    def run(self, calls: Iterable[Call], values: Values, *, copies_data: bool = True) -> Values:
        for call in calls:
            values[call] = self._make(call, partial(self._fill, values, copies_data))
        return values

    def _fill(self, values: Values, copies_data: bool, argument: Any) -> Any:
        kind = type(argument)
        if kind is Result:
            return self.value(argument, values)
        if kind is Weight:
            return self.weights[argument]
        if kind is Data:
            if argument not in values:
                numbers = self.numbers(argument, values)
                values[argument] = numbers.to(argument.device, copy=copies_data)
            return values[argument]
        if kind is list or kind is tuple:
            return kind([self._fill(values, copies_data, each) for each in argument])
        return argument

    def _make(self, call: Call, fill: Callable[[Any], Any]) -> Any:
        args = [fill(each) for each in call.args]
        kwargs = {name: fill(each) for name, each in call.kwargs.items()}
        if call.random_state and not (self.holds_out and call.has_weights):
            _restore(*call.random_state)
        rewrite = self.change.rewrite if call.site in self.change.sites else None
        if self.is_evaluating and call.has_weights and (key := call.dropout_key):
            rewrite = with_argument(key, 0.0)
        if call.has_grad and not call.autocast and not rewrite:
            result = call.function(*args, **kwargs)
        else:
            autocast = torch.autocast(*call.autocast) if call.autocast else nullcontext()
            with autocast, torch.set_grad_enabled(call.has_grad and torch.is_grad_enabled()):
                result = rewrite(call, args, kwargs) if rewrite else call.function(*args, **kwargs)
        return args[0] if call.op == "setitem" else result

    @staticmethod
    def value(result: Result, values: Values) -> Any:
        whole = values[result.call]
        return whole if result.index is None else whole[result.index]

    def numbers(self, data: Data, values: Values) -> Tensor:
        """Data are prepared again only if the change is in their preparation."""
        source = data.source
        if not (self.change.is_preparation and source and self._is_prepared(source.call)):
            return data.tensor
        # What was made before training began is made once.
        store = self._shared if source.call.updates == self._set_up else values
        if source.call not in store:
            self.run([source.call], store, copies_data=False)
        numbers: Tensor = self.value(source, store)
        return numbers.to(data.tensor.dtype) if data.tensor.is_floating_point() else numbers

    def _is_prepared(self, call: Call) -> bool:
        if call not in self._prepared:
            sources = (each.source for each in call.operands if type(each) is Data)
            is_after = any(each and self._is_prepared(each.call) for each in sources)
            self._prepared[call] = is_after or call.site in self.change.sites
        return self._prepared[call]


def each_tensor(result: Any, convert: Callable[[Tensor], Any]) -> Any:
    return mapped(result, lambda each: convert(each) if isinstance(each, Tensor) else each)


def with_argument(key: int | str, value: Any) -> Rewrite:
    """Makes the call with another value for one argument."""

    def rewrite(call: Call, args: list[Any], kwargs: Options) -> Any:
        given: Any = args if isinstance(key, int) else kwargs
        given[key] = value
        return call.function(*args, **kwargs)

    return rewrite


def _restore(device: torch.device, state: Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)
