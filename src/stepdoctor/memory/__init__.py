"""Fits a training step into the memory that there is."""

from stepdoctor.memory.batch_size import find_batch_size
from stepdoctor.memory.split_backward import SplitBackward

__all__ = ["SplitBackward", "find_batch_size"]
