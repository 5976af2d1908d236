"""Names the line that broke your PyTorch training."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stepdoctor.watcher import watch

__all__ = ["watch"]

# Loaded on first use: scripts set variables that torch reads when it is imported.
_HOMES = {
    "watch": "stepdoctor.watcher",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'stepdoctor' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
