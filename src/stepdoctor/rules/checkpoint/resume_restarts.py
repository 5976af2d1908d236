"""Training resumes with the weights alone, so the learning rate or the optimizer starts again.

## What it finds

Loaded weights that are trained on at the rate that their run began with, and not the lower one that
it had reached. Also an optimizer that starts afresh although the checkpoint holds its state. And
a resume that loads the optimizer's state, but leaves out a layer that the checkpoint holds.

## Why it matters

Large updates throw the model out of the minimum that it had reached. The loss jumps, and takes long
to come back.

## Example

```diff
 import io
 scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
 optimizer.param_groups[0]["lr"] = 0.2
 for step in range(150):
     update(F.l1_loss(model(x), x[:, :4]))
     scheduler.step()
 file = io.BytesIO()
 torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
 file.seek(0)
 saved = torch.load(file)
 model.load_state_dict(saved["model"])
-optimizer = torch.optim.Adam(model.parameters(), lr=0.2)  # found here
+optimizer = torch.optim.Adam(model.parameters(), lr=0.2)
+optimizer.load_state_dict(saved["optimizer"])
 for step in range(40):
     update(F.l1_loss(model(x), x[:, :4]))
```

## Lookalikes

It is a note unless the loss starts where it had stopped and then jumps. It stays one where the run
ends clearly better than the checkpoint. Fine-tuning with new layers is quiet, as is a second stage
at a rate of its own.
"""

from collections import deque
from dataclasses import dataclass, field
from statistics import median

from stepdoctor.analysis.wording import location_of, number
from stepdoctor.editing import Alternative
from stepdoctor.facts import (
    Backward,
    Checkpoint,
    CheckpointSaved,
    Load,
    Location,
    ModelRun,
    OptimizerInfo,
    OptimizerStarted,
    OptimizerStep,
    RunSummary,
    innermost,
)
from stepdoctor.rules.base import Diagnosis, Rule, RuleOutput
from stepdoctor.rules.checkpoint._edits import unfiltered
from stepdoctor.rules.checkpoint._resuming import with_state
from stepdoctor.rules.checkpoint._weights import called, left_out_by, listed, parameters

_WINDOW, _FOLLOWED = 16, 128
"""A median of so many losses is steady; a restart shows within so many steps."""
_HIGHER_RATE = 2.0
_SAME_RATE = 0.7
"""A scheduler may have moved the first rate by this factor before the first update."""
_JUMP, _JUMP_FROM_ONE_BATCH, _BETTER = 1.5, 3.0, 0.8
_RESTARTING = ("Restarts", "Cyclic")
_MOST_KEPT = 16


@dataclass
class _Saved:
    """Where the training stood at a save."""

    losses: list[float]
    rate: float | None
    peak: float
    location: Location | None


@dataclass
class _Resume:
    start: OptimizerStarted
    checkpoint: Checkpoint
    saved: _Saved | None
    load: Load | None
    losses: list[float]
    rates: list[float] = field(default_factory=list)
    latest: deque[float] = field(default_factory=lambda: deque(maxlen=_WINDOW))


class ResumeRestarts(Rule):
    explains = ("learning-rate-too-high",)

    def __init__(self) -> None:
        self._losses: deque[float] = deque(maxlen=2 * _WINDOW)
        self._optimizer: OptimizerInfo | None = None
        self._rate: float | None = None
        self._peak = 0.0
        self._saves: deque[tuple[Checkpoint, _Saved]] = deque(maxlen=_MOST_KEPT)
        self._reloaded: ModelRun | None = None
        self._resumes: deque[_Resume] = deque(maxlen=_MOST_KEPT)
        self._current: _Resume | None = None
        self._partly_loaded: ModelRun | None = None

    def on_backward(self, backward: Backward) -> None:
        if backward.loss is not None:
            self._losses.append(backward.loss)
            if resume := self._current:
                resume.latest.append(backward.loss)
                if len(resume.losses) < _FOLLOWED:
                    resume.losses.append(backward.loss)

    def on_step(self, step: OptimizerStep) -> None:
        if step.optimizer is not self._optimizer:
            self._optimizer, self._peak = step.optimizer, 0.0
        if (rate := step.learning_rate) is not None:
            self._rate, self._peak = rate, max(self._peak, rate)
            if (resume := self._current) and len(resume.rates) < _FOLLOWED:
                resume.rates.append(rate)

    def on_saved(self, event: CheckpointSaved) -> None:
        if event.checkpoint.is_trained:
            self._saves.append(
                (
                    event.checkpoint,
                    _Saved(list(self._losses), self._rate, self._peak, event.location),
                )
            )

    def on_model_run(self, run: ModelRun) -> None:
        if run.sources and not any(weight.is_random for weight in parameters(run)):
            self._reloaded = run
        elif run.sources:
            self._partly_loaded = run

    def on_partial_resume(self, start: OptimizerStarted) -> RuleOutput:
        run, held = self._partly_loaded, set(start.optimizer.parameters)
        if run is None or not start.is_loaded:
            return  # With a new optimizer it is fine-tuning, which may want a new head.
        random = [w for w in parameters(run) if w.is_random and w.parameter in held]
        for load in reversed(run.loads):
            source = load.source
            if source and source.learning_rate is not None and (lost := left_out_by(load, random)):
                self._partly_loaded = None
                yield Diagnosis(
                    "warning",
                    load.location,
                    message="the run resumes without some of the checkpoint's weights",
                    label="leaves them random",
                    evidence=[
                        f"{called(source)} holds {listed(lost)} with the same shape",
                        "the optimizer's state is loaded for them, but their values are not",
                    ],
                    fix="to resume, load every key, with `strict=True`",
                    related=[(source.location, "read here")],
                    step=load.step,
                    affects=[run.model, *held],
                    edits=[unfiltered(load.location)],
                )
                return

    def on_started(self, start: OptimizerStarted) -> None:
        run, self._current = self._reloaded, None
        held = set(start.optimizer.parameters)
        if run is None or not any(weight.parameter in held for weight in run.weights):
            return
        self._reloaded = None
        saved = next((saved for each, saved in reversed(self._saves) if each in run.sources), None)
        load, losses = next(reversed(run.loads), None), list(self._losses)[-1:]
        resume = self._current = _Resume(start, run.sources[-1], saved, load, losses)
        self._resumes.append(resume)

    def on_summary(self, summary: RunSummary) -> RuleOutput:
        for resume in self._resumes:
            if resume.rates and (diagnosis := _judge(resume)):
                yield diagnosis


def _judge(resume: _Resume) -> Diagnosis | None:
    start, saved, checkpoint = resume.start, resume.saved, resume.checkpoint
    optimizer = start.optimizer
    is_new_schedule = start.is_scheduler_new and not any(
        word in optimizer.scheduler for word in _RESTARTING
    )
    before = checkpoint.learning_rate or (saved.rate if saved else None)
    rate = max(resume.rates) if is_new_schedule else resume.rates[0]
    is_higher = before is not None and rate > _HIGHER_RATE * before
    rates = rate, optimizer.options.get("initial_lr", rate)
    is_first_rate = saved is None or any(
        _SAME_RATE * saved.peak <= each <= saved.peak / _SAME_RATE for each in rates
    )
    is_restart = is_higher and is_first_rate and (is_new_schedule or not start.is_loaded)
    is_state_unused = checkpoint.learning_rate is not None and not start.is_loaded
    if not is_restart and not is_state_unused:
        return None
    jump = _jump(resume)
    location, fix = optimizer.location, "save `optimizer.state_dict()` and load it on resuming"
    if is_restart:
        message = "the resumed run starts again at its initial learning rate"
        label = f"the rate is {number(rate)} again"
        evidence = f"it was {number(before)} when {called(checkpoint)} was saved"
        if start.is_loaded:
            location = innermost(optimizer.scheduler_created_at)
            fix = "save `scheduler.state_dict()` and load it on resuming"
        elif optimizer.scheduler:
            fix = "save the `state_dict()` of the optimizer and the scheduler, and load both"
    else:
        message = "the optimizer starts afresh, although the checkpoint holds its state"
        label, evidence = (
            "its state is not loaded",
            f"only the weights of {called(checkpoint)} are used",
        )
        fix = f"to resume, call `{optimizer.name}.load_state_dict(...)` too"
    return Diagnosis(
        "warning" if jump and (is_restart or not is_higher) else "note",
        location,
        message=message,
        label=label,
        evidence=[evidence, jump],
        fix=fix,
        related=[(checkpoint.location, "read here" if checkpoint.is_read else "saved here")],
        step=start.step,
        affects=[optimizer, *optimizer.parameters],
        edits=[_edit(resume)],
    )


def _edit(resume: _Resume) -> Alternative:
    start, load = resume.start, resume.load
    parts = {} if start.is_loaded else {"optimizer": start.optimizer.created_at}
    if start.is_scheduler_new:
        parts["scheduler"] = start.optimizer.scheduler_created_at
    save = resume.saved.location if resume.saved else None
    return with_state(parts, save, location_of(load), location_of(load and load.source))


def _jump(resume: _Resume) -> str:
    """In words, if the loss began where it had stopped, rose clearly, and gained nothing by it."""
    losses, before = resume.losses, resume.saved.losses if resume.saved else []
    if len(losses) < _WINDOW // 2 or (before and losses[0] > _JUMP * max(before)):
        return ""
    usual = median(before) if before else losses[0]
    starts = range(1, max(2, len(losses) - _WINDOW + 1))
    worst = max(median(losses[first : first + _WINDOW]) for first in starts)
    # The batches differ, so the rise must also stand out from their spread.
    high = sorted(before)[len(before) * 9 // 10] if before else _JUMP_FROM_ONE_BATCH * usual
    if usual <= 0 or worst <= max(_JUMP * usual, high) or median(resume.latest) < _BETTER * usual:
        return ""
    return f"the loss rose from {number(usual)} to {number(worst)}"
