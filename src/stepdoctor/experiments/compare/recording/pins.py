"""Makes one source of chance give the same values in every run, to prove that it is the cause."""

import itertools
import os
import random
import sys
import time
from collections.abc import Callable, Collection
from functools import wraps
from typing import Any

from stepdoctor.patching import Patches
from stepdoctor.patching.frames import is_users

_CLOCKS = {"time": 1, "perf_counter": 1, "monotonic": 1, "time_ns": 10**9}
"""With the units of each in a second."""
_A_MOMENT = 1_700_000_000


def pin(sources: Collection[str], patches: Patches) -> None:
    """The hash seed is not among these: it is pinned before Python starts."""

    def replace(owner: Any, name: str, pinned: Callable[..., Any]) -> None:
        """For calls by the user's code only. Libraries need the real clock for their timeouts."""
        original = getattr(owner, name)

        @wraps(original)
        def chosen(*args: Any, **kwargs: Any) -> Any:
            return (
                pinned(*args, **kwargs) if is_users(sys._getframe(1)) else original(*args, **kwargs)
            )

        patches.replace(owner, name, chosen)

    def pin_numpy_entropy(module: Any) -> None:
        make, seed, seeds = module.default_rng, module.seed, itertools.count()
        replace(module, "default_rng", lambda seed=None: make(_or_next(seed, seeds)))
        replace(module, "seed", lambda value=None: seed(_or_next(value, seeds)))

    if "torch" in sources:
        patches.when_imported("torch", lambda torch: torch.default_generator.manual_seed(0))
    if "numpy" in sources:
        patches.when_imported("numpy.random", lambda module: module.seed(0))
    if "random" in sources:
        random.seed(0)
    if "entropy" in sources:
        patches.when_imported("numpy.random", pin_numpy_entropy)
        replace(os, "urandom", random.Random(0).randbytes)
    if "clock" in sources:
        for name, units in _CLOCKS.items():
            ticks = itertools.count(
                _A_MOMENT * units if units > 1 else float(_A_MOMENT), units / 1e3
            )
            replace(time, name, map(int, ticks).__next__ if units > 1 else ticks.__next__)
    if "listing" in sources:
        listdir = os.listdir
        replace(os, "listdir", lambda *args: sorted(listdir(*args)))


def _or_next(seed: Any, seeds: "itertools.count[int]") -> Any:
    return next(seeds) if seed is None else seed
