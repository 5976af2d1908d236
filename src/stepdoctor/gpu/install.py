"""Attaches a virtual GPU to torch."""

from typing import Any

import torch

from stepdoctor.gpu.functions import FunctionMode
from stepdoctor.gpu.machine import HOST, CallState, Machine, tensors_in
from stepdoctor.gpu.operators import OperatorMode
from stepdoctor.gpu.randomness import Generators
from stepdoctor.gpu.session import VirtualGpu
from stepdoctor.patching import Patches
from stepdoctor.patching.modes import hide_quiet_modes, insert_mode, remove_mode


def install(gpu: VirtualGpu, patches: Patches) -> None:
    machine = Machine(gpu)
    mode = FunctionMode(machine)
    insert_mode(mode)
    patches.callback(remove_mode, mode)
    patches.enter_context(OperatorMode(machine, Generators(machine)))
    hide_quiet_modes(patches)

    def run_backward(original: Any, roots: Any, *args: Any, **kwargs: Any) -> Any:
        call = CallState(max(map(machine.device_of, tensors_in(roots)), default=HOST))
        call.is_backward = True
        with mode:
            return machine.run(call, original, roots, *args, **kwargs)

    patches.wrap(torch.autograd, "_engine_run_backward", run_backward)
    patches.callback(setattr, machine, "is_closed", True)
