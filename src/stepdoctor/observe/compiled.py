"""Takes the mode off while compiled code runs: the compiler would build it in, and recompile."""

import sys
from types import ModuleType
from typing import Any

from stepdoctor.observe.scene import Scene


def step_aside_for_compiler(scene: Scene) -> None:
    scene.patches.when_imported("torch._dynamo.eval_frame", lambda module: _attach(scene, module))


def _attach(scene: Scene, eval_frame: ModuleType) -> None:
    # Each compiled call sets this flag once on its way in and once on its way out, both times
    # with frame evaluation off. Nothing public marks those two moments.
    original = eval_frame.set_skip_guard_eval_unsafe
    inside: set[int] = set()

    def toggle(frame: int) -> None:
        if frame in inside:
            inside.remove(frame)
            scene.pauses -= 1
        else:
            inside.add(frame)
            scene.pauses += 1
            scene.audience.blind_to(
                "the inside of torch.compile: run once without it to have those lines checked"
            )

    def on_boundary(flag: bool) -> Any:
        caller = sys._getframe(1)
        if caller.f_code.co_name == "compile_wrapper" and scene.is_listening():
            scene.run("compiler", toggle, id(caller))
        return original(flag)

    scene.patches.replace(eval_frame, "set_skip_guard_eval_unsafe", on_boundary)
