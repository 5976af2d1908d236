"""Digests of the states of the global generators. Zero for one that is not imported yet."""

import random
import sys
from typing import Any

from xxhash import xxh3_64_intdigest


def of_python(generator: Any = random) -> int:
    return hash(generator.getstate()[1]) % (1 << 64)


def of_numpy(generator: Any = None) -> int:
    if generator is None:
        # NumPy seeds it at its first use. Asking now keeps that out of the statement that draws.
        generator = getattr(sys.modules.get("numpy"), "random", None)
    if not hasattr(generator, "get_state"):
        return 0
    state = generator.get_state(legacy=False)["state"]
    if "key" in state and "pos" in state:
        return xxh3_64_intdigest(state["key"].data, state["pos"])
    return xxh3_64_intdigest(repr(state).encode())
