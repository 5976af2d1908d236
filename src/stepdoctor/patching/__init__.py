"""Installs and undoes hooks, patches and modes. Importing this package does not import torch."""

from stepdoctor.patching.patches import Patches

__all__ = ["Patches"]
