"""A checkpoint is read, and a model that it fits then runs with random weights.

## What it finds

Weights that are read from a file and never reach a model that runs: nothing loads them, they go
into a copy that is dropped, or the model is built again after the load.

## Why it matters

Predictions are at chance, or fine-tuning starts from nothing, though the script seems to load.

## Example

```diff
 import io
 file = io.BytesIO()
 torch.save(model.state_dict(), file)
 file.seek(0)
 net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
-net.state_dict().update(torch.load(file))  # found here
+net.load_state_dict(torch.load(file))
 print((net(x).argmax(1) == y).sum())
```

## Lookalikes

A model that starts from random weights is quiet if the checkpoint has gone into another that runs,
such as a teacher, or if it is loaded later. A file that is read for its settings is quiet unless
the weights in it fit the model. Even then it is a note, if that model is trained and the script
reads neither the weights nor how far the saved run had come.
"""

import ast
import re

from stepdoctor.analysis.syntax import loop_around
from stepdoctor.analysis.wording import location_of
from stepdoctor.editing import Alternative, Code, Delete, Move, Replace, part, variable
from stepdoctor.facts import Checkpoint, Load, ModelRun, RunSummary, outermost
from stepdoctor.rules.base import Diagnosis, Rule, RuleOutput
from stepdoctor.rules.checkpoint._edits import kept, loading
from stepdoctor.rules.checkpoint._weights import (
    UNTRAINED_BY_MISTAKE,
    Runs,
    built_at,
    called,
    counterparts,
    dropped_at,
    is_trained,
    listed,
    parameters,
    size,
)

_MOST = 0.5
_PROGRESS = re.compile(r"(^|_)(epoch|step|iter|iteration|best|optim\w*|scheduler)($|_)")


class CheckpointNotUsed(Runs, Rule):
    explains = UNTRAINED_BY_MISTAKE

    def __init__(self) -> None:
        super().__init__()
        self._starts: dict[Checkpoint, ModelRun] = {}
        """For a file that was read: the first model to run with random weights in place of its."""

    def on_start(self, run: ModelRun) -> None:
        for checkpoint in run.checkpoints:
            if checkpoint.is_read and not checkpoint.has_run and _fits(checkpoint, run):
                self._starts.setdefault(checkpoint, run)

    def on_summary(self, summary: RunSummary) -> RuleOutput:
        for checkpoint, run in self._starts.items():
            is_used = is_trained(run) or (summary.finished and run.model in self.evaluations)
            if checkpoint.has_run or not is_used or _is_read_back(checkpoint, run):
                continue
            loads = [load for load in run.loads if load.source is checkpoint and load.loaded]
            if not loads or not is_trained(run) or all(load.is_discarded for load in loads):
                yield _diagnose(checkpoint, run, loads[-1] if loads else None)


def _fits(checkpoint: Checkpoint, run: ModelRun) -> bool:
    random = [w for w in parameters(run) if w.initialised and not w.initialised.overwrote]
    pairs = counterparts(random, checkpoint.weights)
    return size(pairs) > _MOST * min(size(parameters(run)), size(checkpoint.weights)) and (
        len(pairs) > 1 or any("." in other.name for other in pairs.values())
    )


def _is_read_back(read: Checkpoint, run: ModelRun) -> bool:
    """A loop checks the file that it has just saved, and then trains its next model."""
    return is_trained(run) and any(
        saved.model.created_at == run.model.created_at and _is_just_after(read, saved)
        for saved in run.checkpoints
        if saved.model
    )


def _is_just_after(read: Checkpoint, saved: Checkpoint) -> bool:
    pairs = zip(reversed(read.created_at), reversed(saved.created_at), strict=False)
    apart = next(((one, other) for one, other in pairs if one != other), None)
    return apart is not None and bool(loop_around(apart[0])) and apart[0].line > apart[1].line


def _is_for_settings(checkpoint: Checkpoint) -> bool:
    """The script takes only such entries from it as a new run may want."""
    if (read := outermost(checkpoint.created_at)) is None:
        return False
    name, nodes = read.target(), read.source.nodes
    keys = {
        node.value: str(node.slice.value)
        for node in nodes
        if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant)
    }
    uses = [node for node in nodes if isinstance(node, ast.Name) and node.id == name]
    uses = [node for node in uses if isinstance(node.ctx, ast.Load)]
    taken = [keys[read.node]] if read.node in keys else [keys.get(use, "") for use in uses]
    entries = {weight.name.partition("/")[0] for weight in checkpoint.weights}
    return all(taken or [""]) and not any(key in entries or _PROGRESS.search(key) for key in taken)


def _diagnose(checkpoint: Checkpoint, run: ModelRun, load: Load | None) -> Diagnosis:
    random = list(counterparts((w for w in parameters(run) if w.is_random), checkpoint.weights))
    name, file = run.model.name, called(checkpoint)
    built = built_at(random[0], run.model) if random else run.model.location
    edits = loading(checkpoint, run.model, random, built)
    if load is None:
        location, label = outermost(checkpoint.created_at), "read, and never loaded"
        message = f"the weights in {file} are read, and never loaded into the model"
        fix = f"pass them to `{name}.load_state_dict(...)`"
        if location and isinstance(location.statement, ast.Expr):  # A load that has no effect.
            code = Code("$model.load_state_dict($read)", model=variable(built), read=location)
            edits.insert(0, Replace(part(location, "value"), code))
    elif dropped := dropped_at(load, run):
        location, label = dropped, "returns a new model, which is dropped"
        message = f"{file} is loaded into a copy of the model that never runs"
        fix = f"use the model that this call returns: `{name} = ...`"
        edits = kept(dropped, run.model)
    elif run.model.serial > load.module.serial and load.is_discarded:
        location, label = built, "a new model, with random weights"
        message = f"the model is built again after {file} was loaded into it"
        fix = "build the model once, or load the checkpoint after this line"
        first: list[Alternative] = [Delete(built)] if load.module.name == name else []
        edits = [*first, Move(load.location, after=built), *edits]
    else:
        location, label = load.location, f"loads {load.module.name}"
        message = f"{file} is loaded into another model than the one that runs"
        fix = f"load it into `{name}`, or run the model that it is loaded into"
    return Diagnosis(
        "note" if load is None and is_trained(run) and _is_for_settings(checkpoint) else "warning",
        location,
        message=message,
        label=label,
        evidence=[f"{name} ran with its initial random {listed(random)}" if random else ""],
        fix=fix,
        related=[(built, "built here"), (location_of(load), "loaded here"), (run.location, "runs")],
        step=checkpoint.step,
        subjects=[run.model, checkpoint],
        affects=[run.model, *(weight.parameter for weight in random)],
        edits=edits,
    )
