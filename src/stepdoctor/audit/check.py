"""The audit of one loss, from its example to its report."""

import re
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from stepdoctor.audit import judging
from stepdoctor.audit.descent import endless_fall
from stepdoctor.audit.engine import Seen, Verdicts, rehearse, rule_on
from stepdoctor.audit.growth import fast_growth
from stepdoctor.audit.hard_inputs import Trial, hard_inputs
from stepdoctor.audit.keeper import Keeper
from stepdoctor.audit.slopes import custom_backwards, wrong_slope
from stepdoctor.audit.subject import Result, Subject
from stepdoctor.facts.audits import Audit
from stepdoctor.findings import Report
from stepdoctor.memory.calm import eagerly
from stepdoctor.observe.observer import environment, other_watches_paused
from stepdoctor.observe.places import Places
from stepdoctor.render.terminal import Terminal
from stepdoctor.rules.rule import Diagnosis
from stepdoctor.watcher import Settings

_OF_NUMBERS = ("non-finite", "bad-sample")
_OF_THE_GRAPH = ("graph-cut", "detached-term", "flat-function", "stray-backward")
_OF_THE_FORMULA = ("loss-broadcast", "penalty-norm", "softmax-dimension", "wrong-loss-input")
_STEPS_TO_BE_SURE = 3


class PrintableReport(Report):
    def __str__(self) -> str:
        """As a run's, but its steps are the inputs that were tried."""
        *body, verdict = Terminal().report(self).splitlines()
        verdict = re.sub(r" in ([\d,]+) step", r" on \1 input", verdict)
        return "\n".join([*(re.sub(r"(--> .*)   in step 0$", r"\1", s) for s in body), verdict])


def check_loss(loss_fn: Callable[..., Any], /, *example: Any, **keywords: Any) -> Report:
    """Audit a loss on the inputs that break losses, made from one example of its arguments.

    The report's findings are like a run's, and `print(report)` shows them. The arguments, the
    modules and the random generators are left as they were. If the loss refuses the example
    itself, its exception passes through.
    """
    if not callable(loss_fn):
        kind = type(loss_fn).__name__
        raise TypeError(f"check_loss takes the loss function and then its arguments, not a {kind}")
    verdicts = Verdicts(Settings.from_pyproject(Path.cwd()))
    with ExitStack() as stack:
        stack.enter_context(other_watches_paused())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        stack.enter_context(eagerly())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        subject = Subject(loss_fn, example, keywords, stack.enter_context(Keeper()))
        _Examination(subject, verdicts).carry_out()
    verdicts.report.environment = environment()
    return PrintableReport(**vars(verdicts.report))


class _Examination:
    def __init__(self, subject: Subject, verdicts: Verdicts) -> None:
        self._subject, self._verdicts, self._report = subject, verdicts, verdicts.report
        self._caller = set(Places().here())

    def carry_out(self) -> None:
        subject = self._subject
        result = subject.run({})
        if result.error and judging.is_refusal(result.error):
            raise result.error
        if not result.error and not subject.trained(subject.leaves({})):
            raise ValueError(
                "nothing to train: the loss uses no floating-point tensor or parameter"
            )
        rules = _OF_THE_GRAPH + _OF_THE_FORMULA + _OF_NUMBERS * (not result.is_finite)
        steps = _STEPS_TO_BE_SURE if result.is_finite else 1
        seen = self._rehearse(Trial("the example", {}), rules, steps)
        self._report.steps = 1
        said = list(judging.about_example(subject, result, seen))
        self._add(said)
        if result.error and not said:
            raise result.error
        is_cut = any(rule == "graph-cut" and d.severity == "error" for rule, d in said)
        if seen.loss is None or seen.error or not result.is_finite or is_cut:
            self._verdicts.blind_to("the hard inputs, as the loss fails on the example itself")
            return
        if seen.loss.op == "unknown":
            self._verdicts.blind_to("the lines inside TorchScript or compiled code")
        if linked := " and ".join(f"`{a.name}`" for a in subject.arguments if a.is_linked):
            self._verdicts.blind_to(
                f"other values and sizes of {linked}, whose graph the loss uses"
            )
        audit = Audit(seen.loss, [a.name for a in subject.arguments if a.is_trained], seen.cuts)
        if not any(rule in _OF_THE_GRAPH and d.severity != "note" for rule, d in said):
            self._measure_gradient(audit, result, seen)
        audit.growth = fast_growth(subject, self._verdicts.blind_to)
        self._add(self._noting_failures(rule_on(audit)).said)
        if (fall := endless_fall(subject)) and (
            why := judging.about_fall(subject, seen.loss, *fall)
        ):
            self._add([("unbounded-loss", why)])
        self._try_hard_inputs()

    def _measure_gradient(self, audit: Audit, result: Result, seen: Seen) -> None:
        subject = self._subject
        if result.steepest:
            audit.slope = wrong_slope(subject)
            audit.custom = custom_backwards(subject, audit.loss) if audit.slope else ()
        elif not subject.run(subject.shaken(1)).steepest:
            # A loss of zero is a satisfied one, unless nothing at all can disturb it.
            far = [Trial("", subject.shaken(seed, 3.0)) for seed in range(8)]
            others = (subject.run(t.inputs) for t in chain(far, hard_inputs(subject)))
            if result.loss or not any(o.steepest or o.loss for o in others if not o.error):
                audit.flat_at = result.loss
                reached = (seen.backward.reached if seen.backward else None) or ()
                audit.killer = next((weight.killer for weight in reached if weight.killer), None)

    def _try_hard_inputs(self) -> None:
        subject, has_failed = self._subject, False
        for trial in hard_inputs(subject):
            if trial.is_compound and has_failed:
                return
            result = subject.run(trial.inputs, flat=trial.flat)
            self._report.steps += 1
            if judging.is_failure(subject, trial, result):
                seen = self._rehearse(trial, _OF_NUMBERS)
                said = list(judging.about_trial(trial, result, seen))
                self._add(said)
                has_failed |= bool(said)

    def _rehearse(self, trial: Trial, rules: tuple[str, ...], steps: int = 1) -> Seen:
        return self._noting_failures(rehearse(self._subject, trial, rules, steps))

    def _noting_failures(self, seen: Seen) -> Seen:
        self._report.disabled += [
            part for part in seen.disabled if part not in self._report.disabled
        ]
        return seen

    def _add(self, said: Iterable[tuple[str, Diagnosis]]) -> None:
        for rule, diagnosis in said:
            place = diagnosis.place
            if place is None or place in self._caller:
                if diagnosis.severity == "note":
                    continue  # It is about the inside of a library's loss.
                place = self._subject.returns_at or place
            related = [pair for pair in diagnosis.related if pair[0] not in self._caller]
            self._verdicts.add(rule, replace(diagnosis, place=place, related=related))
