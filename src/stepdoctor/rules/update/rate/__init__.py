"""The updates are too large or too small, by a setting of the optimizer or of its schedule."""
