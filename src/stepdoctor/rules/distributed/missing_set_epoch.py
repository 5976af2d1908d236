"""A `DistributedSampler` is never told the epoch, so it never reshuffles.

## What it finds

A shuffling sampler with a `set_epoch` method that gives training the same order in pass after
pass: `set_epoch` is not called, is called with a constant or on another sampler, or the sampler is
built anew for each epoch.

## Why it matters

Its order depends on its seed and its epoch alone. Every epoch has the same batches, and each rank
keeps the same part of the data for the whole run.

## Example

```diff
 data = TensorDataset(x, y)
 sampler = torch.utils.data.DistributedSampler(data)  # found here
 model = nn.parallel.DistributedDataParallel(model)
 loader = DataLoader(data, batch_size=4, sampler=sampler)
 for epoch in range(3):
+    sampler.set_epoch(epoch)
     for inputs, labels in loader:
         update(F.cross_entropy(model(inputs), labels))
```

## Lookalikes

A sampler with `shuffle=False` is quiet, and so is one that only feeds evaluation. Lightning and
accelerate call `set_epoch` themselves.
"""

from dataclasses import dataclass

from stepdoctor.editing import Alternative, Code, Insert, SetArgument, part, variable
from stepdoctor.facts import (
    Backward,
    Batch,
    Epoch,
    LoaderInfo,
    OptimizerStep,
    TracedLoss,
    ancestors,
    innermost,
)
from stepdoctor.rules.base import Diagnosis, Rule, RuleOutput
from stepdoctor.rules.distributed._epochs import epoch_loop

_MOST_LOADERS = 32
"""A script may build a loader for each evaluation."""
_FIRST_MODELS_STEPS = 2
"""An optimizer that begins later than this trains a new model, which may see the old order."""


@dataclass
class _Pass:
    epoch: Epoch
    order: object
    backwards: int
    """How many calls there had been at its first batch."""


class MissingSetEpoch(Rule):
    explains = ("repeated-batches",)

    def __init__(self) -> None:
        self._backwards = 0
        self._open: dict[LoaderInfo, _Pass] = {}
        """Passes that have not yet been seen to feed training."""
        self._repeats: dict[object, list[_Pass]] = {}
        """By the loader's line: the latest passes that trained in one order."""
        self._in_a_loss: set[object] = set()

    def on_step(self, step: OptimizerStep) -> None:
        if step.optimizer.steps == 1 and step.step > _FIRST_MODELS_STEPS:
            self._repeats.clear()

    def on_backward(self, backward: Backward) -> None:
        self._backwards += 1

    def on_loss(self, loss: TracedLoss) -> None:
        if self._open:
            self._in_a_loss |= {v.loader.created_at for v in ancestors(loss.root) if v.loader}

    def on_epoch(self, epoch: Epoch) -> None:
        if order := epoch.sampler.order or epoch.digest:
            self._open[epoch.loader] = _Pass(epoch, order, self._backwards)
            if len(self._open) > _MOST_LOADERS:
                del self._open[next(iter(self._open))]

    def on_batch(self, batch: Batch) -> RuleOutput:
        latest = self._open.get(batch.loader)
        if latest is None or batch.index == 0 or self._backwards == latest.backwards:
            return
        del self._open[batch.loader]
        line = batch.loader.created_at
        if self._in_a_loss and line not in self._in_a_loss:
            return
        same = [earlier for earlier in self._repeats.get(line, ()) if earlier.order == latest.order]
        same = self._repeats[line] = [*same[-3:], latest]
        # A warm-up pass may share its order with the first real epoch.
        if len(same) == (2 if latest.epoch.sampler.set_at is None else 3):
            yield _diagnose(same)


def _name_of(epoch: Epoch) -> str:
    location, loader = epoch.sampler.location, epoch.loader.location
    if location and loader and location.statement is loader.statement:
        return f"{loader.target('loader')}.sampler"
    return location.target("sampler") if location else "sampler"


def _diagnose(passes: list[_Pass]) -> Diagnosis:
    first, last = passes[0].epoch, passes[-1].epoch
    sampler = last.sampler
    built = sampler.location or last.loader.location
    called = innermost(sampler.set_at or ())
    if called:
        label = f"sets epoch {last.number} each time"
    elif sampler is not first.sampler:
        label = f"built anew, at epoch {last.number} each time"
    else:
        label = f"stays at epoch {last.number}"
    indices = ", ".join(map(str, sampler.order[:4]))
    start = f"samples {indices}" if indices else "the same batch"
    return Diagnosis(
        "warning",
        called or built,
        message=f"the {sampler.kind} shuffles every epoch into the same order",
        label=label,
        evidence=[f"the passes from steps {first.step} and {last.step} both began with {start}"],
        fix=f"call `{_name_of(last)}.set_epoch(epoch)` before each epoch's loop over the loader",
        related=[
            (built, "shuffles by its epoch"),
            (last.location, "repeats the last epoch's batches"),
        ],
        step=last.step,
        affects=[last.loader],
        edits=_edits(last),
    )


def _edits(last: Epoch) -> list[Alternative]:
    inside, epoch = epoch_loop(last.stack)
    owners = {
        "sampler": variable(last.sampler.created_at),
        "loader": variable(last.loader.created_at),
    }
    codes = ["$loader.sampler.set_epoch($epoch)"]
    if last.sampler.location and part(last.sampler.location, "value") == last.sampler.location:
        codes.insert(0, "$sampler.set_epoch($epoch)")
    called = innermost(last.sampler.set_at or ())
    return [
        SetArgument(called, "epoch", Code("$epoch", epoch=epoch), 0),
        *(Insert(Code(code, epoch=epoch, **owners), before=inside) for code in codes),
    ]
