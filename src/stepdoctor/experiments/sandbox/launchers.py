"""The two programs that can make the mounts. Each gives the words to put before a command."""

import glob
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

from stepdoctor.experiments.sandbox.mounts import Mount

Launcher = Callable[[list[Mount]], list[str]]

_ACCELERATORS = ("nvidia*", "dxg", "kfd", "dri", "accel*", "davinci*")


def bubblewrap(mounts: list[Mount]) -> list[str]:
    words = ["bwrap", "--die-with-parent", "--unshare-net", "--unshare-pid", "--unshare-ipc"]
    words += ["--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev"]
    for device in (path for name in _ACCELERATORS for path in glob.glob(f"/dev/{name}")):
        words += ["--dev-bind", device, device]
    for kind, source, target in mounts:
        if kind == "overlay":
            words += ["--overlay-src", target, "--overlay", f"{source}/upper", f"{source}/work"]
        else:
            words += ["--bind" if kind == "writable" else "--ro-bind", source]
        words.append(target)
    return [*words, "--chdir", os.getcwd(), "--"]


def unshare(mounts: list[Mount]) -> list[str]:
    """With util-linux alone, as few systems have a bubblewrap that is new enough for overlays."""
    return [
        *("setpriv", "--pdeathsig", "KILL", "unshare", "--map-current-user", "--keep-caps"),
        *("--mount", "--net", "--ipc", "--pid", "--mount-proc", "--kill-child"),
        *(sys.executable, "-I", "-S", str(Path(__file__).with_name("enter.py"))),
        json.dumps(mounts),
    ]
