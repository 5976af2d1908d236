"""Picks out the tensor that is on the wrong device, and follows it back to where it got there."""

import ast
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

from stepdoctor.analysis.syntax import names_in
from stepdoctor.editing import (
    Alternative,
    Replace,
)
from stepdoctor.facts import (
    Attribute,
    Crash,
    DeviceState,
    Location,
    ModuleInfo,
    ParameterInfo,
    TracedTensor,
    ancestors,
)
from stepdoctor.rules.base import Diagnosis, RuleOutput
from stepdoctor.rules.written import (
    operand_at,
)

LOOKALIKES = ("dtype-mismatch", "shape-mismatch")
"""Rules that some of CUDA's wordings could set off."""

_ON_HOST, _ON_DEVICE = r"torch\.\w+", r"(torch\.\w+\.\w+|(?!CPU)[A-Z]{3}\w+Type)"
_MISMATCH = re.compile(
    rf"same device|Input type \({_ON_DEVICE}\) and \w+ type \({_ON_HOST}\)"
    rf"|Input type \({_ON_HOST}\) and \w+ type \({_ON_DEVICE}\)"
    r"|Placeholder storage has not been allocated on MPS|Input tensor is not an XLA tensor"
    r"|parameters and buffers on device|is not on the expected device"
)


@dataclass
class MisplacedTensor:
    """The operand of a failing call that is on another device than the rest."""

    crash: Crash
    state: DeviceState
    value: TracedTensor | None
    """None if the failing call's tensors were temporaries, in a step that was not traced."""
    device: str
    wanted: str
    others: list[TracedTensor]

    @property
    def history(self) -> list[TracedTensor]:
        """It and the values on the same device that it was made from, nearest first."""
        if self.value is None:
            return []
        walk = ancestors(self.value, lambda v: v.device == self.device and v.parameter is None)
        return [value for value in walk if value.device == self.device]

    @property
    def parameter(self) -> ParameterInfo | None:
        """A module's parameter that is on the wrong device."""
        # On another card, the layers upstream may be there by design.
        history = self.history if self.device == "cpu" else self.history[:1]
        return next((v.parameter for v in history if v.parameter and v.parameter.module), None)

    @property
    def unregistered(self) -> ModuleInfo | ParameterInfo | None:
        """That parameter, or the module around it, that a plain list or dict holds."""
        if (parameter := self.parameter) is None or parameter.container:
            return parameter
        ancestry = parameter.module.ancestry if parameter.module else ()
        return next((module for module in ancestry if module.container), None)

    @property
    def attribute(self) -> Attribute | None:
        """The plain attribute of a module that it is, or was made from."""
        history, scopes = self.history, self.state.scopes
        mentioned = names_in(scopes[0].location.node) if scopes and self.is_untraced else []
        for attribute in self.state.attributes:
            held, is_named = attribute.variable, f"self.{attribute.name}" in mentioned
            is_used = held.is_operand or held.value in history or is_named
            if held.device == self.device and is_used:
                return attribute
        return None

    @property
    def is_untraced(self) -> bool:
        """The trace does not reach back to where it was made."""
        chain = self.chain
        return not chain or (chain[-1].op == "unknown" and chain[-1].loader is None)

    @property
    def chain(self) -> list[TracedTensor]:
        """It and each value's main input, back to the call that put it on its device."""
        chain = [self.value] if self.value else []
        while chain and not self._begins(chain[-1]):
            sources = [source for source in chain[-1].inputs if source.device == self.device]
            shaped = [source for source in sources if source.shape] or sources
            if not shaped:
                break
            chain.append(shaped[0])
        return chain

    @property
    def wanted_name(self) -> str:
        """How the script names the right device."""
        at = self.crash.location if self.device == "cpu" else None
        names = (name for name in ("device", "DEVICE", "dev") if at and at.definition(name))
        return next(names, f'"{self.wanted}"')

    def moved(self, at: Location | None) -> list[Alternative]:
        """The edit that moves an expression. The script may name its device only later."""
        is_expression = at is not None and isinstance(at.node, ast.expr)
        name = self.wanted_name
        is_later = at and not at.scope and (named := at.definition(name)) and named.line > at.line
        device = f'"{self.wanted}"' if is_later else name
        return [Replace(at, f"$it.to({device})")] if is_expression else []

    @property
    def operand(self) -> Location | None:
        """The expression for it in the failing line."""
        call = self.crash.call
        devices = [value.device for value in call.inputs[:2]] if call else []
        if call is None or self.device not in devices:
            return None
        return operand_at(call, devices.index(self.device))

    def _begins(self, value: TracedTensor) -> bool:
        is_layers_output = self.device != "cpu" and any(s.parameter for s in value.inputs)
        is_delivered = value.location is not None and isinstance(value.location.node, ast.For)
        return bool(value.loader or value.parameter or is_layers_output or is_delivered)


class MismatchHandler(ABC):
    """Finds the misplaced tensor for a rule, and adds to its diagnosis where the devices meet."""

    @abstractmethod
    def diagnose(self, misplaced: MisplacedTensor) -> Diagnosis | None: ...

    def on_crash(self, crash: Crash) -> RuleOutput:
        if (misplaced := _misplaced_in(crash)) and (own := self.diagnose(misplaced)):
            op = crash.call.op if crash.call else "the failing call"
            shape = f" of shape {misplaced.value.shape}" if misplaced.value else ""
            devices = f"one{shape} on {misplaced.device}, and another on {misplaced.wanted}"
            yield replace(
                own,
                location=own.location or crash.location,
                evidence=[f"{op} gets tensors on two devices: {devices}", *own.evidence],
                related=[*own.related, (crash.location, "the devices meet here")],
                affects=[misplaced.parameter and misplaced.parameter.location],
            )


def _misplaced_in(crash: Crash) -> MisplacedTensor | None:
    state = crash.devices
    if state is None or state.oom or state.misplaced_state or not _MISMATCH.search(crash.message):
        return None
    operands = [value for value in state.operands if value.shape or value.device != "cpu"]
    if len({value.device for value in operands}) < 2:
        operands = state.operands
    named = re.findall(r"cpu|\b(?:cuda|xpu|mps|xla|npu|mlu|musa|mtia|hpu):\d+", crash.message)
    devices = list(dict.fromkeys([*(value.device for value in operands), *named]))
    cards = [device for device in devices if ":" in device] or ["cuda:0"]
    # Among cards, the one that holds the weights is where the work belongs.
    wanted = next((v.device for v in operands if v.parameter and v.device in cards), cards[0])
    device = "cpu" if "cpu" in devices or len(cards) < 2 else next(c for c in cards if c != wanted)
    candidates = (value for value in operands if value.device == device)
    value = min(candidates, key=lambda value: value.parameter is None, default=None)
    others = [value for value in operands if value.device == wanted]
    return MisplacedTensor(crash, state, value, device, wanted, others)
