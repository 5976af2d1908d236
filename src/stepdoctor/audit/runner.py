"""Runs the loss under observers of its own, and gathers what the rules say of it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from stepdoctor.audit.arguments import Argument
from stepdoctor.audit.edge_cases import Trial
from stepdoctor.audit.loss_under_test import LossUnderTest
from stepdoctor.facts import (
    Audit,
    Crash,
    Event,
    NonFinite,
    ParameterInfo,
    PartDisabled,
    Trace,
    TracedBackward,
    TracedTensor,
    UnexplainedCrash,
)
from stepdoctor.observe.core import EventBus, Registry
from stepdoctor.observe.engine import Engine
from stepdoctor.observe.options import WatchOptions
from stepdoctor.observe.trace.recorder import Recorder
from stepdoctor.patching.frames import internal_work
from stepdoctor.rules import all_rules
from stepdoctor.rules.base import Diagnosis, Rule, probes_of
from stepdoctor.watcher.rule_runner import RuleRunner

Found = list[tuple[str, Diagnosis]]
"""Diagnoses, each with its rule's name."""


@dataclass
class TrialResult:
    """What the observers and the rules made of one trial."""

    found: Found = field(default_factory=list)
    loss: TracedTensor | None = None
    cuts: list[TracedTensor] = field(default_factory=list)
    """In the first step."""
    parameters: dict[Argument, ParameterInfo] = field(default_factory=dict)
    reached: Sequence[ParameterInfo] = ()
    """By the last backward call."""
    nonfinite: NonFinite | None = None
    crash: Crash | None = None
    error: Exception | None = None
    disabled: list[PartDisabled] = field(default_factory=list)

    def note(self, event: Event) -> None:
        match event:
            case NonFinite():
                self.nonfinite = event
            case TracedBackward():
                self.reached = event.reached
            case Trace(step=0):
                self.cuts = [value for value in event.values if value.is_cut and value.op != "grad"]
            case Crash():
                self.crash = event
            case PartDisabled():
                self.disabled.append(event)


class _IdleOptimizer(torch.optim.Optimizer):
    """Tells the rules what is trained, and changes nothing."""

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        pass


def _engine(names: Collection[str], seen: TrialResult) -> Engine:
    """Only the named rules run, and those about crashes."""
    rules = [
        rule
        for rule in all_rules().values()
        if rule.name in names or not {Crash, UnexplainedCrash}.isdisjoint(rule.handlers.values())
    ]

    def keep(rule: type[Rule], event: Event, diagnoses: list[Diagnosis]) -> None:
        if rule.name in names or isinstance(event, Crash | UnexplainedCrash):
            seen.found += [(rule.name, diagnosis) for diagnosis in diagnoses]

    def run(event: Event) -> None:
        if not (seen.nonfinite and isinstance(event, NonFinite)):  # The first is the cause.
            seen.note(event)
            runner.run(event)

    engine = Engine(EventBus(), WatchOptions(trace_all=True, probes=probes_of(rules)))
    runner = RuleRunner(rules, engine.guard, keep)
    engine.guard.bus.subscribe(Event, run)
    return engine


def run_watched(
    tested: LossUnderTest, trial: Trial, rules: Collection[str], steps: int = 1
) -> TrialResult:
    """Run steps that update nothing. After the first, the inputs are perturbed a little."""
    leaves, seen = tested.leaves(trial.inputs), TrialResult()
    given = [a for a in tested.free if not a.sites]
    varied = [a for a in given if a.is_trained] or given[:1]
    nearby = [tested.perturbed(step, arguments=varied) for step in range(1, steps)]
    engine = _engine(rules, seen)
    for argument, leaf in leaves.items():
        if argument.is_trained and leaf.is_leaf:
            info = ParameterInfo((), is_nn_parameter=False, attribute=f"`{argument.name}`")
            seen.parameters[argument] = engine.get(Registry).parameters.set(leaf, info)
    try:
        engine.install()
        optimizer = _IdleOptimizer([{"params": tested.trained(leaves)}], {})
        for inputs in [{}, *nearby]:
            with internal_work():
                for argument, numbers in inputs.items():
                    leaves[argument].data = numbers
                tested.state_guard.gradients.hold(tested.trained(leaves))
            optimizer.zero_grad()
            loss = tested.call(leaves, flat=trial.flat)
            if seen.loss is None:
                untraced = TracedTensor("unknown", requires_grad=loss.requires_grad)  # TorchScript.
                seen.loss = engine.get(Recorder).values.get(loss) or untraced
            loss.backward()
            optimizer.step()
    except Exception as error:
        seen.error = error
        engine.crashed(error)
    finally:
        engine.settle(finished=True)
        engine.close()
    return seen


def judge_audit(audit: Audit) -> TrialResult:
    """Ask the rules that receive an `Audit`."""
    seen = TrialResult()
    _engine(all_rules(), seen).guard.bus.publish(audit)
    return seen
