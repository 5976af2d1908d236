"""Runs the loss under a watch of its own, and gathers what the rules say into one report."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from stepdoctor.audit.hard_inputs import Trial
from stepdoctor.audit.subject import Argument, Subject
from stepdoctor.facts import Backward, BadNumber, Crash, Trace, Value, Weight
from stepdoctor.facts.audits import Audit
from stepdoctor.patching.frames import unwatched
from stepdoctor.rules import all_rules
from stepdoctor.rules.rule import Diagnosis, Rule
from stepdoctor.watcher import Settings, Watcher

_CRASH_TOPICS = ("crash", "unexplained_crash")


@dataclass
class Seen:
    """What came of one watch."""

    said: list[tuple[str, Diagnosis]] = field(default_factory=list)
    loss: Value | None = None
    cuts: list[Value] = field(default_factory=list)
    """In the first step."""
    weights: dict[Argument, Weight] = field(default_factory=dict)
    backward: Backward | None = None
    """The last call."""
    bad_number: BadNumber | None = None
    crash: Crash | None = None
    error: Exception | None = None
    disabled: list[str] = field(default_factory=list)


class _ArgumentWeight(Weight):
    """An argument in the part of a weight, which findings call by the loss's name for it."""

    @property
    def name(self) -> str:
        return f"`{self.attribute}`"


class _Idle(torch.optim.Optimizer):
    """Tells the rules what is trained, and changes nothing."""

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        pass


class _Rehearsal(Watcher):
    """Only some rules listen, and what they say is kept for the audit to judge."""

    def __init__(self, rules: Collection[str]) -> None:
        super().__init__(Settings(trace_all=True))
        self.seen = Seen(disabled=self.report.disabled)
        self._listeners = {
            topic: [entry for entry in entries if entry[0].name in rules or topic in _CRASH_TOPICS]
            for topic, entries in self._listeners.items()
        }

    def tell(self, topic: str, fact: object) -> None:
        if isinstance(fact, BadNumber):
            if self.seen.bad_number:
                return
            self.seen.bad_number = fact
        elif isinstance(fact, Backward):
            self.seen.backward = fact
        elif isinstance(fact, Trace) and fact.step == 0:
            self.seen.cuts = [v for v in fact.values if v.is_cut and v.op != "grad"]
        elif isinstance(fact, Crash):
            self.seen.crash = fact
        super().tell(topic, fact)

    def _record(self, rule: Rule, diagnoses: Iterable[Diagnosis], *, is_verdict: bool) -> None:
        self.seen.said += [(rule.name, diagnosis) for diagnosis in diagnoses]

    def train(self, subject: Subject, trial: Trial, steps: int) -> None:
        leaves = subject.leaves(trial.inputs)
        nearby = [subject.shaken(step) for step in range(1, steps)]
        self.start()
        try:
            if self._observer is None:
                return
            scene = self._observer.scene
            with unwatched():
                for argument, leaf in leaves.items():
                    if argument.is_trained and leaf.is_leaf:
                        weight = _ArgumentWeight((), "", False, (), attribute=argument.name)
                        self.seen.weights[argument] = scene.registry.weights.set(leaf, weight)
            optimizer = _Idle([{"params": subject.trained(leaves)}], {})
            for inputs in [{}, *nearby]:
                with unwatched():
                    for argument, numbers in inputs.items():
                        leaves[argument].data = numbers
                    subject.keeper.gradients.hold(subject.trained(leaves))
                optimizer.zero_grad()
                loss: Tensor = subject.call(leaves, flat=trial.flat)
                if self.seen.loss is None:
                    unseen = Value("unknown", tracked=loss.requires_grad)  # As TorchScript's is.
                    self.seen.loss = scene.recorder.values.get(loss) or unseen
                loss.backward()
                optimizer.step()
        except Exception as error:
            self.seen.error = error
            self.crashed(error)
        finally:
            self.close()


def rehearse(subject: Subject, trial: Trial, rules: Collection[str], steps: int = 1) -> Seen:
    """Train on a trial's inputs in appearance only. After one step, they are shaken a little."""
    rehearsal = _Rehearsal(rules)
    rehearsal.train(subject, trial, steps)
    return rehearsal.seen


def rule_on(audit: Audit) -> Seen:
    """Ask the rules that only an audit sets off."""
    rehearsal = _Rehearsal(all_rules())
    rehearsal.tell("audit", audit)
    return rehearsal.seen


class Verdicts(Watcher):
    """Watches nothing: it makes one report, with the user's settings, of many rehearsals."""

    def add(self, rule: str, diagnosis: Diagnosis) -> None:
        """The first input that shows a fault stands for all that do."""
        place = diagnosis.place
        key = rule, place and (place.file, place.line), diagnosis.severity
        if key not in self._told:
            self._told.add(key)
            self._record(all_rules()[rule](), [diagnosis], is_verdict=False)
            self._publish()
