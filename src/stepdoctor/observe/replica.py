"""Follows this rank's copy of one data-parallel model, and holds it against a peer's."""

import weakref
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from stepdoctor.facts import Backward, Loader, Optimizer, Stack, Step, Weight
from stepdoctor.facts.ranks import DataCompared, LocalUpdate, WeightsCompared
from stepdoctor.facts.replicas import Sampler, Wrapper
from stepdoctor.observe import measures
from stepdoctor.observe.mailbox import Mailbox
from stepdoctor.observe.scene import Scene

_FIRST_UPDATES = 6
_MOST_PER_UPDATE = 8
_MOST_WEIGHTS = 24
_MOST_ON_SUSPICION = 256
_AGREEMENTS_TO_TRUST = 4
"""Equal weights after this many local updates mean that the script averages them itself."""
_ROUNDING = 1e-6


@dataclass
class Intake:
    """Digests of what went into one update."""

    inputs: list[int | None] = field(default_factory=list)
    losses: list[float | None] = field(default_factory=list)
    batches: dict[Loader, list[int | None]] = field(default_factory=dict)

    @property
    def wants_inputs(self) -> bool:
        return len(self.inputs) < _MOST_PER_UPDATE


class Replica:
    def __init__(
        self, scene: Scene, record: Wrapper, model: nn.Module, subject: str, ignored: set[str]
    ) -> None:
        """`ignored` names the parameters that the ranks are meant to keep to themselves."""
        self._scene = scene
        self.record = record
        self.model = weakref.ref(model)
        self._ignored = ignored
        self._reduced = set(record.reduced)
        self._weights = {scene.registry.weight(tensor) for tensor in model.parameters()}
        self._is_updated_by: dict[Optimizer, bool] = {}
        # The wrapper has just made the weights equal, so they name the model in every rank.
        start = zlib.crc32(repr([_sample(t) for t in self._sampled().values()]).encode())
        self._mailbox = Mailbox(f"{subject}/{start}", record.rank, record.peer)
        self.is_compared = record.size > 1
        self.intake: Intake | None = Intake()
        self._updates = 0
        self._is_sample_due = False
        self._is_armed = self._was_armed = self._ends_locally = False
        self._unsynced_forward: Stack | None = None
        self._backward: Backward | None = None
        self._local_updates = self._agreements = self._extra_samples = 0

    @property
    def _is_suspected(self) -> bool:
        return self._local_updates > 0 and self._agreements < _AGREEMENTS_TO_TRUST

    def called(self, *, syncs: bool) -> None:
        """The wrapper begins a forward pass that records a graph."""
        self._unsynced_forward = None if syncs else self._scene.places.here()
        if syncs:
            self._is_armed = self._was_armed = True
            # The store's rank can't end before this pass's collectives, so the store is there.
            self._exchange()

    def after_backward(self, backward: Backward) -> None:
        if self.intake and len(self.intake.losses) < _MOST_PER_UPDATE:
            self.intake.losses.append(backward.loss)
        if backward.reached is None:
            self._backward, self._ends_locally = backward, False
        elif not self._reduced.isdisjoint(backward.reached):
            self._backward, self._ends_locally = backward, not self._is_armed
            self._is_armed = False
        if self._is_sample_due:  # Only now: scripts that average weights do so after the update.
            self._is_sample_due = False
            self._offer_weights()
            if self._is_suspected:
                self._exchange()

    def after_update(self, step: Step, sampler: Sampler | None) -> None:
        optimizer = step.optimizer
        if optimizer not in self._is_updated_by:
            self._is_updated_by[optimizer] = not self._weights.isdisjoint(optimizer.weights)
        if not self._is_updated_by[optimizer]:
            return
        if self._reduced and self._backward and (self._ends_locally or not self._was_armed):
            self._local_updates += 1
            self._scene.notice(("local update", self.record.place))
            cause = self._backward, self._unsynced_forward, self._updates, self._collectives()
            self._scene.emit(
                "local_update", LocalUpdate(step.step, step.stack, self.record, *cause)
            )
        self._is_armed = self._was_armed = self._ends_locally = False
        self._backward = self._unsynced_forward = None
        if self.intake:
            self._offer_intake(self.intake, step, sampler)
        self._updates += 1
        self.intake = Intake() if self._updates < _FIRST_UPDATES else None
        self._is_sample_due = self._updates <= _FIRST_UPDATES or self._updates.bit_count() == 1
        if self._is_suspected and self._extra_samples < _MOST_ON_SUSPICION:
            self._extra_samples += 1
            self._is_sample_due = True

    def _collectives(self) -> int | None:
        if self.is_compared and dist.is_initialized() and dist.get_world_size() == self.record.size:
            with suppress(RuntimeError):  # Not every backend counts.
                world: Any = dist.group.WORLD
                return int(world._get_sequence_number_for_group())
        return None

    def last_call(self) -> None:
        """Ranks that never wait for each other can be far apart: the peer may have caught up."""
        if self._is_suspected:
            self._exchange(is_last=True)

    def _exchange(self, *, is_last: bool = False) -> None:
        if self.is_compared:
            self._mailbox.exchange(is_last=is_last)

    def _sampled(self) -> dict[str, Tensor]:
        model = self.model()
        if model is None or not self._reduced:
            return {}
        groups: tuple[list[tuple[str, Tensor]], ...] = [], []
        for name, tensor in model.named_parameters():
            if tensor.requires_grad and name not in self._ignored:
                groups[self._scene.registry.weights.get(tensor) in self._reduced].append(
                    (name, tensor)
                )
        return {n: t for group in groups for n, t in group[:: len(group) // _MOST_WEIGHTS + 1]}

    def _offer_weights(self) -> None:
        tensors = self._sampled()
        mine = {name: _sample(tensor) for name, tensor in tensors.items()}
        weights = {name: self._scene.registry.weight(tensor) for name, tensor in tensors.items()}
        late = [weight for weight in weights.values() if weight not in self._reduced]
        event = WeightsCompared(self._scene.step, (), self.record, self._updates, {}, late)
        if mine:
            receive = partial(self._compare_weights, event, weights, mine)
            self._mailbox.compare(f"weights {self._updates}", mine, receive)

    def _compare_weights(
        self, event: WeightsCompared, weights: dict[str, Weight], mine: Any, theirs: Any
    ) -> None:
        for name, weight in weights.items():
            pairs = zip(mine[name], theirs.get(name, ()), strict=False)
            gap = max((abs(here - there) for here, there in pairs), default=0.0)
            if gap > _ROUNDING * max(map(abs, mine[name]), default=0.0):
                event.gaps[weight] = gap
        self._agreements = self._agreements + 1 if self._local_updates and not event.gaps else 0
        self._scene.emit("weights_compared", event)

    def _offer_intake(self, intake: Intake, step: Step, sampler: Sampler | None) -> None:
        # A loader that outran the backward calls fed an evaluation. Some fetch one batch ahead.
        most = len(intake.losses) + (self._updates == 0)
        fed = {loader: each for loader, each in intake.batches.items() if len(each) <= most}
        batches = {_name(loader): digests for loader, digests in fed.items()}

        def receive(theirs: Any) -> None:
            event = DataCompared(
                step.step,
                step.stack,
                self.record,
                fingerprint=hash(tuple(intake.inputs or map(tuple, batches.values()))),
                same_inputs=_agree(intake.inputs, theirs["inputs"]),
                loss=next(iter(intake.losses), None),
                same_loss=intake.losses == theirs["losses"],
                same_batches={
                    loader: _agree(digests, theirs["batches"].get(_name(loader)))
                    for loader, digests in fed.items()
                },
                sampler=sampler,
            )
            self._scene.emit("data_compared", event)

        note = {"inputs": intake.inputs, "losses": intake.losses, "batches": batches}
        self._mailbox.compare(f"data {self._updates}", note, receive)


def _sample(tensor: Tensor) -> list[float]:
    elements = measures.sample(tensor)
    return elements[:: len(elements) // 32 + 1]


def _name(loader: Loader) -> str:
    return " ".join(str(place.line) for place in loader.born)


def _agree(mine: list[int | None], theirs: object) -> bool:
    return bool(mine) and None not in mine and mine == theirs
