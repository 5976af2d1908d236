"""The ranks of a data-parallel job all train on the same batches.

## What it finds

Two ranks of one `DistributedDataParallel` or FSDP2 group that get identical data in three steps in
a row, while the data change from step to step: a loader without a `DistributedSampler`, a sampler
that is given the same rank everywhere, a stream that is not split, or batches that are drawn with
one seed.

## Why it matters

The average of equal gradients is that gradient. The job uses all its devices to do the work of one.

## Example

```diff
 data = TensorDataset(x, y)
-loader = DataLoader(data, batch_size=2, shuffle=True)  # found here
+loader = DataLoader(data, batch_size=2, sampler=torch.utils.data.DistributedSampler(data))
 model = nn.parallel.DistributedDataParallel(model)
 for inputs, labels in loader:
     update(F.cross_entropy(model(inputs), labels))
```

## Lookalikes

Ranks that make, load or slice out their own data are quiet, with or without a sampler. So are
validation loaders, full-batch training, and tensor or pipeline parallelism, whose ranks are meant
to share their data.
"""

from dataclasses import dataclass

from stepdoctor.facts import Backward, Loader, Place, Reseed, Value
from stepdoctor.facts.lineage import COPIES, ancestors
from stepdoctor.facts.ranks import DataCompared
from stepdoctor.facts.replicas import Wrapper
from stepdoctor.rules.rule import Diagnosis, Rule, Says
from stepdoctor.rules.wording import number

_STEPS = 3
_MOST_KEPT = 8
_DRAWS = ("rand", "multinomial", "normal", "bernoulli", "poisson", "uniform")
_SELECTIONS = frozenset({"getitem", "chunk", "split", "tensor_split", "narrow", "index_select"})


@dataclass
class _Lineage:
    """Where a traced step's loss came from."""

    loaders: list[Loader]
    drawn_at: Place | None
    """The step's first random call outside the model."""
    taken_at: Place | None
    """Its first call on the data."""
    is_noisy: bool
    selects_rows: bool


class SameDataOnEveryRank(Rule):
    def __init__(self) -> None:
        self._lineages: dict[int, _Lineage] = {}
        self._runs: dict[Wrapper, list[DataCompared]] = {}
        self._seeded_at: Place | None = None

    def on_reseed(self, reseed: Reseed) -> None:
        if reseed.generator == "torch":
            self._seeded_at = reseed.place

    def on_replica_backward(self, backward: Backward) -> None:
        if backward.root is not None and backward.step not in self._lineages:
            self._lineages[backward.step] = _lineage_of(backward.root)
            if len(self._lineages) > _MOST_KEPT:
                del self._lineages[next(iter(self._lineages))]

    def on_data_compared(self, compared: DataCompared) -> Says:
        run = self._runs.setdefault(compared.wrapper, [])
        if not _is_duplicate(compared, self._lineages.get(compared.step)):
            run.clear()
            return
        run.append(compared)
        if len(run) == _STEPS and len({each.fingerprint for each in run}) > 1:
            yield self._diagnose(run)

    def _diagnose(self, run: list[DataCompared]) -> Diagnosis:
        first, wrapper, sampler = run[0], run[0].wrapper, run[0].sampler
        # Not the first step, in which the data set itself was made.
        lineage = self._lineages.get(run[1].step) or _Lineage([], None, None, False, False)
        delivering = [loader for loader, is_same in run[1].same_batches.items() if is_same]
        loader = next(iter(lineage.loaders or delivering), None)
        related = [(wrapper.place, f"averages {wrapper.size} equal gradients")]
        if loader and sampler and loader.sampler == sampler.kind:
            place, label = sampler.place or loader.place, "gives every rank the same share"
            fix = "leave out `num_replicas` and `rank`, or pass the world size and the global rank"
        elif loader and "Infinite" in loader.sampler:
            place, label = loader.place, "every rank reads the same stream"
            fix = "split the iterable data set by `torch.distributed.get_rank()`"
        elif loader:
            place, label = loader.place, "gives every rank the whole data set, in one order"
            fix = (
                "pass `sampler=DistributedSampler(dataset)` in place of `shuffle`, and call its"
                " `set_epoch` before each epoch"
            )
        elif lineage.drawn_at:
            place, label = lineage.drawn_at, "draws the same numbers in every rank"
            fix = "add the rank to the seed of the generator that draws the batches"
            related.append((self._seeded_at, "the latest seeding"))
        else:
            place, label = lineage.taken_at or wrapper.place, "the same in every rank"
            fix = "give each rank its share, as in `data[rank::world_size]`, or a seed of its own"
        low, high = sorted((wrapper.rank, wrapper.peer))
        evidence = [
            f"ranks {low} and {high} had identical batches in steps {first.step} to {run[-1].step}",
            f"both had a loss of {number(first.loss)} in step {first.step}" * first.same_loss,
        ]
        message = "every rank trains on the same data"
        return Diagnosis("warning", place, message, label, evidence, fix, related, first.step)


def _is_duplicate(compared: DataCompared, lineage: _Lineage | None) -> bool:
    if compared.same_inputs and compared.same_loss:
        return True
    # Each rank's own dropout or noise may hide it. A rank's own rows of a shared batch do not.
    if lineage is None or not lineage.is_noisy or lineage.selects_rows:
        return False
    fed = lineage.loaders or compared.same_batches
    batches = [same for loader, same in compared.same_batches.items() if loader in fed]
    return all(batches) if batches else compared.same_inputs


def _lineage_of(root: Value) -> _Lineage:
    values = sorted((v for v in ancestors(root) if v.step == root.step), key=lambda v: v.serial)
    data = [v for v in values if not (v.tracked or v.callers) and v.op not in (*COPIES, "unknown")]
    draws = [value for value in values if value.op.startswith(_DRAWS)]
    return _Lineage(
        loaders=list(dict.fromkeys(value.loader for value in values if value.loader)),
        drawn_at=next((value.place for value in draws if not value.callers), None),
        taken_at=next((value.place for value in data), None),
        is_noisy=bool(draws) or any("dropout" in value.op for value in values),
        selects_rows=any(map(_selects_rows, values)),
    )


def _selects_rows(value: Value) -> bool:
    if value.op not in _SELECTIONS or not value.inputs or (value.callers and value.tracked):
        return False
    whole, *indices = value.inputs
    # A data set's `__getitem__` takes one sample, and so drops a dimension.
    is_fewer = len(value.shape) == len(whole.shape) and value.shape[:1] != whole.shape[:1]
    return is_fewer or bool(indices)
