"""The edits that make a fix in the hooks of a Lightning module."""

import ast

from stepdoctor.editing import Alternative, Insert, Repair, Replace, SetArgument, part
from stepdoctor.frameworks.loops.hooks import Hook


def interval(hook: Hook, better: str) -> Alternative:
    """`configure_optimizers` says how often its scheduler steps."""
    entry, outer, own = map(hook.entry, ("interval", "optimizer", "scheduler"))
    wrapped = f'{{"scheduler": $it, "interval": "{better}"}}'
    said = f"step the scheduler after each {'update' if better == 'step' else better}"
    if entry and not (outer and outer[0] == entry[0]):
        return Repair(said, Replace(entry[1], f'"{better}"'))
    if own:
        return Repair(said, SetArgument(own[0], "interval", f'"{better}"'))
    if given := hook.entry("lr_scheduler"):
        return Repair(said, Replace(given[1], wrapped))
    returned = part(hook.result, "value")
    match returned and returned.node:
        case ast.Tuple(elts=[_, ast.List(elts=[only])]) if returned:
            return Repair(said, Replace(returned.of(only), wrapped))
    return None


def stepping_schedule(step: Hook) -> list[Alternative]:
    """After each update, or after an epoch's last. The rerun shows which the schedule counts."""
    call, last = "self.lr_schedulers().step()", step.find(ast.Call, r".*\.step\(")[-1:]
    ways = (f"if self.trainer.is_last_batch:\n    {call}", call)
    return [Insert(code, after=at) for at in last for code in ways]


def to_manual(constructor: Hook) -> Alternative:
    return Insert("self.automatic_optimization = False", last_in=constructor.location)


def returning(step: Hook, loss: str) -> Alternative:
    body = getattr(step.location and step.location.node, "body", [None])
    if step.location and isinstance(body[-1], ast.Return):
        return Replace(step.location.of(body[-1]), f"return {loss}")
    return Insert(f"return {loss}", last_in=step.location)


def updating(step: Hook, optimizer: str, method: str) -> list[Alternative]:
    """With several optimizers, each backward call may be the one."""
    call, calls = f"{optimizer}.{method}()", step.find(ast.Call, r"self\.manual_backward\(")
    return [Insert(call, after=at) if method == "step" else Insert(call, before=at) for at in calls]
