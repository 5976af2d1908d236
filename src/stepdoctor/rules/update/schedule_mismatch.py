"""The learning-rate schedule does not fit the run, or is not stepped as it was meant to be.

## What it finds

| mistake | what the run shows |
| --- | --- |
| a warm-up longer than the run | the rate is still rising at the end, far below its target |
| counted in batches, stepped for each epoch | the schedule has hardly begun when the run ends |
| counted in epochs, stepped for each batch | the decay ends at once, or a cosine swings |
| stepped for each batch of an accumulation | the schedule ends after a part of the run |
| never stepped, or built anew in each epoch | the rate never changes |
| built on an optimizer that was replaced | it is stepped, and the rate in use never changes |
| `ReduceLROnPlateau` in the wrong `mode` | it cuts the rate because an accuracy does not fall |
| another scheduler that is given a loss | it takes the loss for the epoch |

## Why it matters

Nothing is raised. The run trains at a rate that nobody chose, often a small part of the right one.

## Example

```diff
 schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=60)  # found here
 for epoch in range(3):
     for batch in range(20):
         update(F.cross_entropy(model(x), y))
-    schedule.step()
+        schedule.step()
```

## Lookalikes

A short test with the schedule of a long run gets a note, as does a run that learns well during its
warm-up, or that has learnt its task before an early decay. Warm restarts, cyclical rates, range
tests and a new scheduler for each task are quiet. So is a run that was ended early.
"""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from stepdoctor.analysis.harm import LONG_RUN, has_failed, has_lagged, has_solved
from stepdoctor.analysis.syntax import loop_around, statements_near, words_in
from stepdoctor.analysis.wording import count, number
from stepdoctor.facts import (
    Batch,
    LoaderInfo,
    Location,
    RunSummary,
    SchedulerInfo,
    Setting,
    UpdateHistory,
)
from stepdoctor.rules.base import Diagnosis, Rule, RuleOutput
from stepdoctor.rules.update._history import (
    LENGTHS,
    KnowsUpdates,
    is_adaptive,
    length_setting,
    schedule_location,
)

_LEAST_UPDATES = 20  # Fewer show no schedule.
_RARELY = 4  # Updates for each step of the scheduler, from which it is stepped by epoch.
_EACH_UPDATE = 0.9  # Steps of the scheduler for each update, from which it is stepped by batch.
_UNFINISHED, _FAR_BELOW, _HARDLY_BEGUN = 0.9, 0.3, 0.15  # Of a warm-up's target.
_LONGEST_IN_EPOCHS = 45  # A longer warm-up counts batches.
_RISING_SHARE = 0.3  # Of a one-cycle schedule, by default.
_WHOLE_RATE = 0.5  # Under Adam, a rate above this is a base that a schedule scales down.
_DECAYED, _EARLY = 0.02, 0.3  # Of the peak; of the run.
_SAME_LENGTH = 0.1  # A last, partial batch or group makes two counts differ by up to this share.
_ROUND = 10  # A length that is a multiple of this may equal the run's by chance.
_REPEATED = 3  # Times that something must happen to be no accident.
_HIGHER_IS_BETTER = {"acc", "accuracy", "f1", "auc", "auroc", "iou", "miou", "bleu", "correct"}
_REVERSES = {"err", "error", "gap", "drop", "neg", "inv"}
_PER_BATCH = Setting("scheduler_interval", (), "epoch", "step")
_PER_EPOCH = Setting("scheduler_interval", (), "step", "epoch")
_STEP_EACH_UPDATE = "step the scheduler after each update, or count its length in epochs"
_STEP_EACH_EPOCH = "step the scheduler once in each epoch, or count its length in updates"


class _Mismatch(NamedTuple):
    is_certain: bool
    message: str
    evidence: str
    fix: str
    setting: Setting | None = None
    location: Location | None = None


class ScheduleMismatch(KnowsUpdates, Rule):
    explains = ("update-too-small", "lost-to-rounding")

    def __init__(self) -> None:
        super().__init__()
        self._epoch_began: tuple[LoaderInfo, int] | None = None
        self._latest: Batch | None = None
        self._epoch = 0
        """Its length in steps, where a loader has shown it."""

    def on_batch(self, batch: Batch) -> None:
        latest, self._latest = self._latest, batch
        if self._epoch_began is None:
            # The loader that trains is the one between whose batches a step ends.
            if latest and latest.loader is batch.loader and latest.step < batch.step:
                self._epoch_began = batch.loader, latest.step
        elif batch.loader is self._epoch_began[0] and batch.index == 0 and not self._epoch:
            self._epoch = batch.step - self._epoch_began[1]

    def on_summary(self, summary: RunSummary) -> RuleOutput:
        everyone = self.histories(summary, 0)
        for history in everyone if summary.finished else ():
            if history.rates.updates < _LEAST_UPDATES:
                continue
            found = _left_behind(history, everyone) or _warm_up(history, summary)
            if not found and len({each.location for each in history.schedulers}) == 1:
                found = self._judge(history, history.schedulers[-1], summary)
            if found:
                steps = (s for each in history.schedulers for s, _ in _step_calls(history, each))
                yield Diagnosis(
                    "warning" if found.is_certain else "note",
                    found.location or schedule_location(history),
                    message=found.message,
                    label="this schedule",
                    evidence=[found.evidence],
                    fix=found.fix,
                    related=[(next(steps, None), "stepped here")],
                    step=history.first_step,
                    subjects=history.optimizer.parameters,
                    setting=found.setting,
                )

    def _judge(
        self, history: UpdateHistory, scheduler: SchedulerInfo, summary: RunSummary
    ) -> _Mismatch | None:
        if found := _wrong_metric(history, scheduler):
            return found
        if not history.rates.changed_at and (found := _never_moves(history, scheduler, summary)):
            return found
        if 0 < _RARELY * scheduler.calls <= scheduler.updates:
            return _too_rarely(history, scheduler)
        if scheduler.calls >= _EACH_UPDATE * scheduler.updates > 0:
            found = _too_often(history, scheduler) or self._swings(history, scheduler)
            return found or self._ends_early(history, scheduler, summary)
        return None

    def _swings(self, history: UpdateHistory, scheduler: SchedulerInfo) -> _Mismatch | None:
        name = "T_max" if "T_max" in scheduler.settings else "num_training_steps"
        rates, length = history.rates, scheduler.settings.get(name)
        if scheduler.settings.get("num_cycles", 0) >= 1:
            return None
        # A new scheduler for each task makes the rate rise again, too.
        if not length or rates.turns < 2 or scheduler.position <= length:
            return None
        is_epochs = bool(self._epoch) and round(rates.updates / self._epoch) == length
        return _Mismatch(
            is_epochs or _has_length_of_outer_loop(history, scheduler),
            "the cosine schedule is stepped far past its end, so the learning rate swings",
            f"`{name}` is {number(length)}, and it was stepped after each of {rates.updates:,}"
            f" updates: the rate rose again {count(rates.turns, 'time')}",
            _STEP_EACH_EPOCH,
            _PER_EPOCH,
        )

    def _ends_early(
        self, history: UpdateHistory, scheduler: SchedulerInfo, summary: RunSummary
    ) -> _Mismatch | None:
        rates = history.rates
        end = max((index for index, rate in rates.curve if rate > _DECAYED * rates.peak), default=0)
        if not rates.falls or end > _EARLY * rates.updates or rates.latest > _DECAYED * rates.peak:
            return None
        if scheduler.kind == "LambdaLR" and rates.latest > _DECAYED**2 * rates.peak:
            return None  # Such as 1/t, which is meant to fall fast at first.
        has_epochs = bool(self._epoch) or bool(_loops_around(history)[1:])
        is_certain = has_failed(summary) or (has_epochs and has_lagged(summary))
        if scheduler.mode:  # It lowers the rate of a run that has nothing to learn, too.
            is_certain &= has_epochs
        else:
            is_certain |= end < self._epoch and not has_solved(summary)
            is_certain |= _has_length_of_outer_loop(history, scheduler)
        return _Mismatch(
            is_certain,
            f"the learning rate has decayed after {end + 1:,} of {rates.updates:,} updates",
            f"the scheduler is stepped after each update, and took the rate from"
            f" {number(rates.peak)} to {number(rates.latest)}",
            _STEP_EACH_EPOCH,
            _PER_EPOCH,
        )


def _warm_up(history: UpdateHistory, summary: RunSummary) -> _Mismatch | None:
    rates, target = history.rates, history.given_rate or 0
    if rates.falls or not rates.rises or rates.latest > _UNFINISHED * target:
        return None
    if any(scheduler.kind == "CyclicLR" for scheduler in history.schedulers):
        return None
    interval = rates.changed_at / rates.rises
    is_base = target >= _WHOLE_RATE and is_adaptive(history.optimizer)
    if rates.updates - rates.changed_at > interval + 1 or is_base:
        return None
    length = rates.rises * (target - rates.first) / (rates.latest - rates.first)
    # Noisy data keep the loss high too, so a run that learns must have reached even less.
    most = _HARDLY_BEGUN if summary.learning.verdict == "learning" else _FAR_BELOW
    is_harmful = rates.updates >= LONG_RUN and has_lagged(summary) and rates.latest <= most * target
    reached = f"rose from {number(rates.first)} to {number(rates.latest)}, of {number(target)}"
    first = history.schedulers[0] if history.schedulers else None
    if first and first.kind == "OneCycleLR":  # Its rise is not a straight line.
        length = _RISING_SHARE * first.settings["total_steps"]
    is_run_long = first is not None and first.kind == "OneCycleLR" and _too_rarely(history, first)
    if interval >= _RARELY and (length >= _LONGEST_IN_EPOCHS or is_run_long):
        return _Mismatch(
            True,
            f"the warm-up is stepped once in {interval:.0f} updates, so it never ends",
            f"in {rates.updates:,} updates, the learning rate {reached}",
            _STEP_EACH_UPDATE,
            _PER_BATCH,
            first.location if first else None,
        )
    settings = first.settings if first else {}
    name = next((n for n in settings if "warm" in n.lower() or n == "total_iters"), None)
    argument = (name, LENGTHS.get(name, 1)) if name else ()
    return _Mismatch(
        is_harmful,
        "the warm-up is longer than the run",
        f"in {rates.updates:,} updates, the learning rate {reached}",
        "shorten the warm-up to about a tenth of the run",
        Setting("warmup_steps", argument, settings.get(name or ""), max(1, rates.rises // 10)),
        first.location if first else None,
    )


def _too_rarely(history: UpdateHistory, scheduler: SchedulerInfo) -> _Mismatch | None:
    """Its length is the run's in updates."""
    setting, updates = length_setting(scheduler), history.rates.updates
    length = scheduler.settings[str(setting.argument[0])] if setting else 0
    if not setting or abs(length - updates) > _SAME_LENGTH * updates:
        return None
    counts_updates = "steps" in str(setting.argument[0])
    return _Mismatch(
        counts_updates or (length == updates and (length % _ROUND > 0 or _is_computed(scheduler))),
        "the schedule counts updates, but is stepped once in each epoch",
        f"`{setting.argument[0]}` is {length:,.0f} and the run made {updates:,} updates, but the"
        f" scheduler was stepped once in about {scheduler.updates // max(1, scheduler.calls)}",
        _STEP_EACH_UPDATE,
        _PER_BATCH,
    )


def _never_moves(
    history: UpdateHistory, scheduler: SchedulerInfo, summary: RunSummary
) -> _Mismatch | None:
    rates = history.rates
    evidence = f"the learning rate was {number(rates.first)} in all {rates.updates:,} updates"
    loop = loop_around(scheduler.location) if scheduler.location else None
    is_repeated = len(history.schedulers) >= _REPEATED * (1 if loop else 2)
    if is_repeated and all(each.position <= 1 for each in history.schedulers):
        message = "the scheduler is built anew again and again, so it never gets past its start"
        # Where it is stepped in a loop of its own, it is built for each task, and they are short.
        loops = (loop_around(at) for at, _ in _step_calls(history, scheduler))
        is_for_task = any(inner and inner is not loop for inner in loops)
        return _Mismatch(not is_for_task, message, evidence, "build it once, before the loop")
    if scheduler.calls or scheduler.position > 0:
        return None
    is_held_down = rates.first <= _FAR_BELOW * (history.given_rate or 0)
    is_called = any(_step_calls(history, scheduler))
    if is_called and not is_held_down:
        return None  # Its turn may come at the end of the only epoch.
    return _Mismatch(
        (is_held_down and has_failed(summary)) or _is_unused(history, scheduler),
        "the scheduler is never stepped" + ", so its warm-up never ends" * is_held_down,
        evidence,
        "call the scheduler's `step()` after each update or each epoch, as its length is counted",
        _PER_BATCH if is_held_down else None,
    )


def _left_behind(history: UpdateHistory, everyone: list[UpdateHistory]) -> _Mismatch | None:
    optimizer = history.optimizer
    for old in everyone if not (history.schedulers or history.rates.changed_at) else ():
        is_replaced = old.optimizer.serial < optimizer.serial and not set(
            optimizer.parameters
        ).isdisjoint(old.optimizer.parameters)
        if is_replaced and old.schedulers and old.schedulers[-1].idle_calls > 1:
            return _Mismatch(
                True,
                "the scheduler belongs to an optimizer that this one has replaced",
                f"it is still stepped, and the learning rate in use stayed at"
                f" {number(history.rates.first)} for {history.rates.updates:,} updates",
                "build the scheduler again, on the new optimizer",
                location=optimizer.location,
            )
    return None


def _wrong_metric(history: UpdateHistory, scheduler: SchedulerInfo) -> _Mismatch | None:
    """Only the source tells what a number that the scheduler gets is meant to be."""
    rates = history.rates
    course = f"the rate went from {number(rates.peak)} to {number(rates.latest)}"
    for location, call in _step_calls(history, scheduler):
        metric = ast.unparse(call.args[0]) if call.args else ""
        words = set(re.findall(r"[a-z0-9]+", metric.lower()))
        rises, falls = bool(words & _HIGHER_IS_BETTER), "loss" in words
        if rises == falls or (rises and words & _REVERSES):
            continue
        if scheduler.is_between_steps:
            return _Mismatch(
                True,
                f"{scheduler.kind} takes `{metric}` for the number of the epoch",
                f"only `ReduceLROnPlateau` follows a metric; {course}",
                "call `step()` without an argument",
                location=location,
            )
        right, is_plain = "max" if rises else "min", not re.search(r"[-/]", metric)
        is_wrong = scheduler.mode not in ("", right) and scheduler.settings.get("best", -1) >= 0
        if is_wrong and is_plain and rates.falls:
            return _Mismatch(
                True,
                f"the scheduler cuts the learning rate whenever `{metric}` improves",
                f"its mode is {scheduler.mode!r}; {course}",
                f"pass `mode={right!r}`",
                Setting("scheduler_mode", ("mode", 1), scheduler.mode, right),
            )
    return None


def _too_often(history: UpdateHistory, scheduler: SchedulerInfo) -> _Mismatch | None:
    """Its length is the run's in updates, and it is stepped several times for each."""
    setting, updates = length_setting(scheduler), history.rates.updates
    length = scheduler.settings[str(setting.argument[0])] if setting else 0
    times = round(scheduler.calls / scheduler.updates)
    if times < 2 or abs(length - updates) > _SAME_LENGTH * updates:
        return None
    return _Mismatch(
        True,
        f"the scheduler is stepped {times} times for each update, so its schedule ends early",
        f"its length is {length:,.0f}, and the run made {updates:,} updates",
        "step the scheduler only where the optimizer steps",
    )


def _name_of(scheduler: SchedulerInfo) -> str:
    return scheduler.assigned_name("").rpartition(".")[2]


def _step_calls(
    history: UpdateHistory, scheduler: SchedulerInfo
) -> Iterator[tuple[Location, ast.Call]]:
    """The statements that step it, as far as its name tells."""
    for statement in statements_near([*history.stepped_at, scheduler.location]):
        match statement.node:
            case ast.Call(ast.Attribute(owner, "step")) as call:
                if _name_of(scheduler) in words_in(owner):
                    yield statement, call


def _is_unused(history: UpdateHistory, scheduler: SchedulerInfo) -> bool:
    """Its variable is neither stepped nor passed on, so that no run can step it."""
    location, name = scheduler.location, _name_of(scheduler)
    if location is None or not name or name != scheduler.assigned_name(""):
        return False
    nodes = location.source.nodes
    reads = sum(isinstance(n, ast.Name) and n.id == name and type(n.ctx) is ast.Load for n in nodes)
    looks = sum(isinstance(n, ast.Attribute) and ast.unparse(n.value) == name for n in nodes)
    return reads == looks and not any(_step_calls(history, scheduler))


def _is_computed(scheduler: SchedulerInfo) -> bool:
    """Its length is written as a product, or from a loader's length or a count of steps."""
    code = scheduler.location.code.partition("(")[2] if scheduler.location else ""
    return bool(re.search(r"\*|len\(|(steps|batches|iters)\b(?!=)", code, re.IGNORECASE))


def _loops_around(history: UpdateHistory) -> list[ast.For]:
    """Those around the update in its own function, outermost first."""
    return [
        node
        for at in history.stepped_at[:1]
        for node in at.source.statements
        if isinstance(node, ast.For) and node.lineno < at.line <= (node.end_lineno or 0)
    ]


def _has_length_of_outer_loop(history: UpdateHistory, scheduler: SchedulerInfo) -> bool:
    """It was given the very expression that counts the epochs."""
    call = scheduler.location.node if scheduler.location else None
    if not isinstance(call, ast.Call):
        return False
    given = {ast.unparse(arg) for arg in (*call.args, *(each.value for each in call.keywords))}
    outer = (loop.iter for loop in _loops_around(history)[:-1])
    return any(
        isinstance(c, ast.Call) and given & set(map(ast.unparse, c.args[-1:])) for c in outer
    )
