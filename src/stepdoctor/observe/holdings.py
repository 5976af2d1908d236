"""What holds a device's memory: the model, the script's variables, their graphs, old tracebacks.

The walk is the same on a real card and a virtual one. The virtual one's ledger adds the line of
every allocation; on a real one, only the trace knows lines.
"""

import re
import sys
from collections import Counter
from collections.abc import Iterable
from types import FrameType, FunctionType, TracebackType
from typing import Any, Literal

import torch
from torch import Tensor, nn

from stepdoctor.facts import Place, innermost
from stepdoctor.facts.devices import Holder, Portion, Shortage
from stepdoctor.observe import measures
from stepdoctor.observe.graph import Graph, Node, standing
from stepdoctor.observe.reachable import Found, Search, frames_of
from stepdoctor.observe.registry import parameters_of, shape_of
from stepdoctor.observe.scene import Scene
from stepdoctor.observe.storages import device_of, saved_by, storage_of
from stepdoctor.observe.tracebacks import entries
from stepdoctor.patching.frames import is_users
from stepdoctor.patching.tensor_bytes import Allocation, active_ledger

_MOST_GRAPHS = 64
_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
_MESSAGE = re.compile(r"CUDA out of memory|CUDA error: out of memory|CUBLAS_STATUS_ALLOC_FAILED")

Sizes = dict[int, int]
"""Bytes by the identity of their storage."""


def shortage_behind(error: BaseException, *, is_scripts_own: bool) -> BaseException | None:
    """The out-of-memory error that this one is, or that the script raised it in answer to."""
    candidates = (error, error.__cause__, error.__context__ if is_scripts_own else None)
    for each in candidates:
        if each and (isinstance(each, torch.OutOfMemoryError) or _MESSAGE.search(str(each))):
            return each
    return None


def portions_of(scene: Scene, allocations: Iterable[Allocation]) -> list[Portion]:
    """A virtual GPU's allocations, totalled by line."""
    places = scene.places
    return by_line(
        (places.place(*each.stack[0]) if each.stack else None, each.nbytes, "")
        for each in allocations
    )


def by_line(blocks: Iterable[tuple[Place | None, int, str]]) -> list[Portion]:
    groups: dict[object, list[tuple[Place | None, int, str]]] = {}
    for block in blocks:
        groups.setdefault((block[0] and (block[0].file, block[0].line), block[2]), []).append(block)
    portions = [
        Portion(
            group[0][0],
            sum(nbytes for _, nbytes, _ in group),
            group[0][2] or f"{len(group):,} tensor{'s' * (len(group) > 1)}",
        )
        for group in groups.values()
    ]
    return sorted(portions, key=lambda portion: -portion.nbytes)


class Tally:
    """Counts the storages of one device, and remembers where each was made and what it is."""

    def __init__(self, scene: Scene, device: str) -> None:
        self._scene = scene
        self._device = device
        self._nodes: dict[Node, Sizes] = {}
        self.blocks: dict[int, tuple[Place | None, int, str]] = {}

    def sizes(self, tensors: Iterable[Tensor], label: str = "", at: Place | None = None) -> Sizes:
        found = {}
        for tensor in tensors:
            storage = storage_of(tensor)
            if storage is not None and device_of(tensor) == self._device:
                found[storage._cdata] = storage.nbytes()
                if storage._cdata not in self.blocks:
                    maker = None if at else self._scene.recorder.last_write(tensor)
                    place = maker.place if maker else at
                    self.blocks[storage._cdata] = place, storage.nbytes(), label
        return found

    def graph(self, tensors: Iterable[Tensor], older_than: int = 0) -> tuple[Sizes, Sizes]:
        """What these tensors' graphs have saved; and the part that nodes before a number saved."""
        every: Sizes = {}
        old: Sizes = {}
        for node in Graph(t for t in tensors if standing(t) == "computed").edges:
            if node not in self._nodes:
                self._nodes[node] = self.sizes(saved_by(node), "saved for backward")
            every |= self._nodes[node]
            if node._sequence_nr() < older_than:
                old |= self._nodes[node]
        return every, old

    def model(self, modules: Iterable[nn.Module] = ()) -> tuple[Sizes, Sizes, Sizes, Sizes]:
        """The weights and buffers, the trainable among them, gradients, and optimizer state."""
        registry = self._scene.registry
        weights: Sizes = {}
        state: Sizes = {}
        parameters = []
        for optimizer, record in registry.optimizers.items():
            parameters += parameters_of(optimizer)
            for entry in optimizer.state.values():
                state |= self.sizes(measures.tensors_in(entry), "optimizer state", record.place)
        for module in modules:
            parameters += module.parameters()
            weights |= self.sizes(module.buffers(), "buffers")
        gradients: Sizes = {}
        for parameter in parameters:
            weight = registry.weights.get(parameter)
            place = weight.place if weight else None
            weights |= self.sizes([parameter], "parameters", place)
            if parameter.is_leaf and parameter.grad is not None:
                gradients |= self.sizes([parameter.grad], "gradients", place)
        return weights, self.sizes(p for p in parameters if p.requires_grad), gradients, state


class Holdings:
    """For one out-of-memory error. Holds its frames: don't keep it."""

    def __init__(self, scene: Scene, error: BaseException, ending: BaseException) -> None:
        """`ending` is the exception that ended the script: `error`, or one raised from it."""
        self._scene = scene
        self._error = error
        own = entries(error.__traceback__)
        outer = [] if ending is error else entries(ending.__traceback__)
        inner = {entry.tb_frame for entry in own}
        self._entries = [e for e in outer if e.tb_frame not in inner and is_users(e.tb_frame)] + own
        self._frames = [entry.tb_frame for entry in self._entries]
        # A launcher's frame holds the script's globals, which are searched under their own names.
        tables = [frame.f_globals for frame in self._frames]
        self._search = Search([error, ending, scene, scene.audience, *tables])
        named = re.search(r"GPU (\d+)", str(error))
        self._index = int(named[1]) if named else 0
        self._tally = Tally(scene, f"cuda:{self._index}")
        self._lines: dict[int, Place] = {}

    def examine(self, old_nodes: int) -> Shortage:
        """Autograd nodes with a number below `old_nodes` have outlived two backward calls."""
        shortage = self._totals()
        modules = self._modules()
        weights, trainable, gradients, state = self._tally.model(modules)
        shortage.parameters, shortage.trainable = sum(weights.values()), sum(trainable.values())
        shortage.gradients, shortage.optimizer_state = sum(gradients.values()), sum(state.values())
        self._describe_work(shortage, modules)
        self._find_holders(shortage, weights | gradients | state, old_nodes)
        reached = sum(nbytes for _, nbytes, _ in self._tally.blocks.values())
        shortage.used = max(shortage.used, reached)
        shortage.unreachable = shortage.used - reached
        shortage.portions = shortage.portions or by_line(self._tally.blocks.values())
        return shortage

    def _totals(self) -> Shortage:
        message = str(self._error)
        shortage = Shortage(
            f"cuda:{self._index}",
            asked=_size_in(message, r"Tried to allocate {}"),
            used=_size_in(message, r"{} is allocated by PyTorch"),
            capacity=_size_in(message, r"{} allowed") or _size_in(message, r"capacity of {}"),
            phase=self._phase(),
        )
        ledger = active_ledger()
        if ledger and (refusal := ledger.last_shortage):
            places = self._scene.places
            shortage.used = sum(each.nbytes for each in refusal.live)
            shortage.capacity = refusal.limit
            shortage.portions = portions_of(self._scene, refusal.live)
            self._lines = {a.storage_id: places.place(*a.stack[0]) for a in refusal.live if a.stack}
        return shortage

    def _phase(self) -> Literal["move", "forward", "backward", "update"]:
        for frame in reversed(self._frames):
            module, function = str(frame.f_globals.get("__name__")), frame.f_code.co_name
            if module.startswith("torch.autograd") and function in ("backward", "grad"):
                return "backward"
            if module == "torch.nn.modules.module" and function == "_apply":
                return "move"
            if self._scene.registry.running(frame):
                return "forward"
            if module.startswith("torch.optim"):
                return "update"
        return "forward"

    def _modules(self) -> list[nn.Module]:
        """Those in use, unlike ones that only a collection keeps."""
        tables = [frame.f_locals for frame in self._frames]
        tables += [frame.f_globals for frame in self._frames if is_users(frame)]
        things = (thing for table in tables for thing in list(table.values()))
        return list({id(t): t for t in things if issubclass(type(t), nn.Module)}.values())

    def _describe_work(self, shortage: Shortage, modules: list[nn.Module]) -> None:
        registry = self._scene.registry
        model = max(modules, key=_parameter_count, default=None)
        caller = None
        for entry in self._entries:
            frame = entry.tb_frame
            if is_users(frame):
                caller = entry
            elif registry.running(frame) and _parameter_count(frame.f_locals["self"]):
                model = frame.f_locals["self"]
                given = [frame.f_locals.get("args"), frame.f_locals.get("kwargs")]
                shapes = (shape_of(tensor) for tensor in measures.tensors_in(given))
                shortage.rows = next((shape[0] for shape in shapes if shape), None)
                shortage.forward_at = self._place(caller) if caller else None
                break
        if model is not None:
            shortage.model, shortage.is_training = registry.layer(model), model.training
        shortage.optimizer = next(reversed(registry.recent_optimizers), None)

    def _place(self, entry: TracebackType) -> Place:
        return self._scene.places.place(entry.tb_frame.f_code, entry.tb_lasti)

    def _find_holders(self, shortage: Shortage, model: Sizes, old_nodes: int) -> None:
        search, tally = self._search, self._tally
        groups: list[tuple[Found, Place | None, bool]] = []
        scope, in_forward, tables = None, False, set()
        for entry in self._entries:
            frame = entry.tb_frame
            in_forward |= bool(self._scene.registry.running(frame))
            variables = [(frame.f_locals, in_forward or not is_users(frame))]
            if is_users(frame):
                scope = self._place(entry)
                variables.insert(0, (frame.f_globals, False))
            for table, is_transient in variables:
                if id(table) not in tables:
                    tables.add(id(table))
                    groups += [
                        (found, scope, is_transient and found.owner is None)
                        for name, thing in list(table.items())
                        if not name.startswith("__")
                        for found in search.groups(name, thing)
                    ]
        graphs: Sizes = {}
        walks = 0
        for found, place, is_transient in groups:
            own = _without(tally.sizes(found.tensors), model)
            kind: Any = "tensor" if found.tensors[0] is found.thing else "collection"
            holder = Holder(found.name, kind, place, is_transient, owner=self._class_of(found))
            if walks < _MOST_GRAPHS and any(standing(t) == "computed" for t in found.tensors):
                walks += 1
                saved, old = (_without(s, model) for s in tally.graph(found.tensors, old_nodes))
                holder.graph_bytes = sum(_without(saved, own).values())
                holder.old_graph_bytes = sum(old.values())
                graphs |= saved
            if own or holder.graph_bytes:
                self._measure(holder, found, own)
                shortage.holders.append(holder)
        shortage.graphs = sum(graphs.values())
        if kept := self._kept_by_tracebacks():
            shortage.holders.append(kept)

    def _measure(self, holder: Holder, found: Found, own: Sizes) -> None:
        holder.own_bytes = sum(own.values())
        holder.items = min(len(own), len(found.thing)) if holder.kind == "collection" else 1
        tensors = [t for t in found.tensors if (s := storage_of(t)) is not None and s._cdata in own]
        holder.visible_bytes = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        holder.shape = shape_of(max(tensors or found.tensors, key=Tensor.numel))
        makers: Counter[Place] = Counter()
        for key, nbytes in own.items():
            if place := self._lines.get(key) or self._tally.blocks[key][0]:
                makers[place] += nbytes
        holder.made_at = makers.most_common(1)[0][0] if makers else None

    def _class_of(self, found: Found) -> Place | None:
        members = vars(found.owner).values() if found.owner else ()
        codes = [member.__code__ for member in members if type(member) is FunctionType]
        return innermost(self._scene.places.stack((code, 0) for code in codes[:1]))

    def _kept_by_tracebacks(self) -> Holder | None:
        """What only the frames of earlier exceptions keep alive."""
        search, tally = self._search, self._tally
        earlier = [("", self._error.__context__), *search.exceptions]
        earlier.append(("sys.last_value", getattr(sys, "last_value", None)))
        seen: set[FrameType] = set(self._frames)
        errors = {id(self._error)}
        holder = Holder("", "traceback", None, in_forward=False)
        most = 0
        for name, error in earlier:
            if error is None or id(error) in errors:
                continue
            errors.add(id(error))
            earlier.append((name, error.__context__))
            frames = [frame for frame in frames_of(error) if frame not in seen]
            seen.update(frames)
            known = set(tally.blocks)
            held = (thing for frame in frames for thing in list(frame.f_locals.values()))
            tensors = [tensor for thing in held for tensor in search.tensors(name, thing)]
            sizes = tally.sizes(tensors) | tally.graph(tensors)[0]
            if nbytes := sum(size for key, size in sizes.items() if key not in known):
                holder.items += 1
                holder.own_bytes += nbytes
                users = [e for e in entries(error.__traceback__) if is_users(e.tb_frame)]
                if nbytes > most and users:
                    most, holder.name = nbytes, name
                    holder.scope, holder.made_at = self._place(users[0]), self._place(users[-1])
        return holder if holder.items else None


def _parameter_count(module: nn.Module) -> int:
    return sum(p.numel() for p in module.parameters() if not nn.parameter.is_lazy(p))


def _without(sizes: Sizes, others: Sizes) -> Sizes:
    return {key: nbytes for key, nbytes in sizes.items() if key not in others}


def _size_in(message: str, phrase: str) -> int:
    found = re.search(phrase.format(r"([\d.]+) (bytes|[KMG]iB)"), message)
    return round(float(found[1]) * _UNITS[found[2]]) if found else 0
