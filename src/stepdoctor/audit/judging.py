"""Decides what a failure on a hard input says about the loss, and words it."""

import dis
import math
import re
import traceback
from collections.abc import Iterator
from dataclasses import replace

import torch

from stepdoctor.audit.descent import SCALES
from stepdoctor.audit.domains import Kind
from stepdoctor.audit.engine import Seen
from stepdoctor.audit.hard_inputs import Trial
from stepdoctor.audit.subject import Argument, Result, Subject
from stepdoctor.facts import Value
from stepdoctor.facts.lineage import graph_of, weights_behind
from stepdoctor.findings import Severity
from stepdoctor.observe.recorder import ESCAPES
from stepdoctor.patching.frames import is_users
from stepdoctor.rules.cuts import explain
from stepdoctor.rules.outcomes import consequence
from stepdoctor.rules.rule import Diagnosis
from stepdoctor.rules.terms import LOSSES, terms_of
from stepdoctor.rules.wording import number

_STOP_GRADIENT = re.compile(r"detach|no_grad|\.data\b")
_OBJECTIVE = re.compile(r"critic|disc|fake|wgan|wasserstein|adv|reward|return|policy|actor", re.I)
_BEFORE_THE_MEAN = 64
"""A gradient that comes this close to overflowing does so on its way through backward."""
_NOT_ABOUT_THE_LOSS = (
    "more than 1 value per channel",
    "The algorithm failed",
    "linalg.",
    "out of memory",
    "can't allocate",
)


def is_refusal(error: Exception) -> bool:
    """The loss raised it on purpose, or is a library's, and so has said what it takes."""
    entry = error.__traceback__
    frames = [frame for frame, _ in traceback.walk_tb(entry)]
    while entry and entry.tb_next:
        entry = entry.tb_next
    if any(frame.f_code.co_name == "_engine_run_backward" for frame in frames):
        return False
    if entry is None or not any(map(is_users, frames)):
        return True
    is_written = dis.opname[frames[-1].f_code.co_code[entry.tb_lasti]] == "RAISE_VARARGS"
    package, part, *_ = f"{frames[-1].f_globals.get('__name__')}.".split(".")
    return is_written and (package != "torch" or part == "distributions")


def is_failure(subject: Subject, trial: Trial, result: Result) -> bool:
    if error := result.error:
        if trial.is_half:  # Other errors say that a kernel or a weight is not there in float16.
            return "without overflow" in str(error) and not is_refusal(error)
        return not is_refusal(error) and not any(text in str(error) for text in _NOT_ABOUT_THE_LOSS)
    return not result.is_finite and not _is_truly_huge(subject, trial, result)


def _is_truly_huge(subject: Subject, trial: Trial, result: Result) -> bool:
    """The right answer is itself beyond the dtype, so no way of writing the loss would do."""
    if not (trial.is_large or trial.is_half):
        return False
    exact = subject.run(subject.cast(trial.inputs, torch.float64))
    if exact.error or exact.dtype is not torch.float64:
        return result.loss == math.inf
    largest = torch.finfo(torch.float16 if trial.is_half else torch.float32).max
    return exact.is_finite and max(abs(exact.loss), _BEFORE_THE_MEAN * exact.steepest) > largest


def is_torchs_loss(value: Value) -> bool:
    return value.op in LOSSES or value.op.endswith("_loss")


def about_trial(trial: Trial, result: Result, seen: Seen) -> Iterator[tuple[str, Diagnosis]]:
    """The rules' findings on a hard input, as far as they are the loss's fault."""
    bad = seen.bad_number
    severity: Severity = "note" if trial.is_compound else "warning"
    if seen.crash and seen.crash.call and seen.crash.call.op == "ctc_loss":
        return  # Its labels and lengths only make sense together.
    if bad and bad.value and is_torchs_loss(bad.value):
        # Each has its documented edges. But it is the caller who lets a selection be empty.
        if all(operand.numel for operand in bad.value.inputs):
            return
        severity = "note" if math.isfinite(result.steepest) else severity
    if bad and trial.is_large and _has_left_domain(trial, seen):
        return
    for rule, diagnosis in seen.said[:1]:
        if trial.is_half and result.error:
            fix = "take the constant from the dtype, as in `torch.finfo(x.dtype).min`"
            diagnosis = replace(diagnosis, fix=fix)
        elif trial.is_half:
            fix = "compute the loss in float32: call `.float()` on its inputs, outside autocast"
            diagnosis = replace(diagnosis, fix=fix)
        yield rule, _placed(diagnosis, seen, trial.words, severity)


def _has_left_domain(trial: Trial, seen: Seen) -> bool:
    """An example within [-1, 1] may be a fresh model's output, or a cosine that must stay there."""
    bad = seen.bad_number
    assert bad is not None
    was_small = all(argument.example.abs().max() <= 1 for argument in trial.inputs)
    is_partial = bad.op in ("acos", "asin", "atanh", "sqrt", "log", "log1p", "pow")
    return was_small and is_partial and bad.phase == "forward" and bad.result == "NaN"


def about_example(subject: Subject, result: Result, seen: Seen) -> Iterator[tuple[str, Diagnosis]]:
    said = [(rule, d) for rule, d in seen.said if rule != "graph-cut" or d.severity == "error"]
    if not result.error and all(rule != "graph-cut" for rule, _ in said):
        # With no graph at all, the rules' word on backward's crash is only a symptom.
        cut_off = [("graph-cut", diagnosis) for diagnosis in _cut_off(subject, result, seen)]
        said = cut_off + said * result.has_gradient
    for rule, diagnosis in said:
        severity = "error" if rule in ("non-finite", "bad-sample") else diagnosis.severity
        yield rule, _placed(diagnosis, seen, "the example", severity)


def _cut_off(subject: Subject, result: Result, seen: Seen) -> Iterator[Diagnosis]:
    """A run has to guess what is meant to be trained. An audit is told, and can ask for each."""
    severity: Severity
    stopped: list[Argument | None] = [
        a for a in seen.weights if a not in result.gradients and not a.is_linked
    ]
    for argument in stopped if result.has_gradient else stopped[:1] or [None]:
        weight = seen.weights[argument] if argument else None
        cuts = [c for c in seen.cuts if not weight or weight in weights_behind(c.inputs[0])]
        cut = next((c for c in reversed(cuts) if c.is_float or not c.dtype), next(iter(cuts), None))
        if not result.has_gradient:
            severity = "error"
        elif cut is None or argument is None:
            continue
        elif argument.is_prediction or (cut.op in ESCAPES and cut.op != "format"):
            severity = "warning"
        elif cut.is_float and _is_written_out(cut):
            severity = "note"
        else:
            continue
        why = explain(cut) if cut else None
        yield Diagnosis(
            severity,
            why.place if why else subject.returns_at,
            f"no gradient reaches {weight.name if weight else 'any parameter'}",
            "the graph ends here" if why else "is not computed from it",
            [why.how] if why else [],
            why.fix if why else "compute the loss from it, in torch calls only",
        )


def _is_written_out(cut: Value) -> bool:
    """It is in the user's line, and not within a function that the line calls."""
    place = explain(cut).place
    return place is not None and bool(_STOP_GRADIENT.search(place.code))


def _placed(diagnosis: Diagnosis, seen: Seen, words: str, severity: Severity) -> Diagnosis:
    """Says which input it took, and drops what only a training run has."""
    of_a_run = consequence(seen.bad_number) if seen.bad_number else None
    evidence = [f"tried with {words}", *(line for line in diagnosis.evidence if line != of_a_run)]
    return replace(
        diagnosis,
        severity=severity,
        label=diagnosis.label.replace("weight makes", "the example holds"),
        evidence=[line.replace(", ?", "") for line in evidence],
        fix=diagnosis.fix.partition(". To be sure of the line")[0],
        step=0,
        count=1,
    )


def about_fall(
    subject: Subject, loss: Value, scaled: list[Argument], losses: list[float]
) -> Diagnosis | None:
    terms = [term for term in terms_of(loss)[0] if term.value.tracked]
    if all(term.sign > 0 and is_torchs_loss(term.value) for term in terms):
        return None  # It is the example that is outside their domain.
    pushed_up = next((term for term in terms if term.sign < 0), None)
    joint = (pushed_up.joined_by if pushed_up else None) or loss
    names = [subject.name, *(argument.name for argument in subject.arguments)]
    is_objective = any(map(_OBJECTIVE.search, names)) or any(
        argument.domain.kind is Kind.NEGATIVE for argument in scaled
    )
    place = next((value.place for value in graph_of(joint) if value.place), None)
    return Diagnosis(
        "note" if is_objective else "warning",
        place,
        "the loss has no lower bound",
        "nothing stops this from going to -inf",
        [
            f"after a few steps downhill, scaling {' and '.join(f'`{a.name}`' for a in scaled)} by"
            f" {', '.join(map(str, SCALES))} gives {', '.join(map(number, losses))}",
            "a critic's or a policy's objective is unbounded by design, and needs a penalty or"
            " fresh samples to hold it" * is_objective,
        ],
        "check its sign; put a hinge on a margin, `F.relu(...)`, or normalise the embeddings."
        " For triplets, there is `stepdoctor.losses.batch_hard_triplet_loss`",
    )
