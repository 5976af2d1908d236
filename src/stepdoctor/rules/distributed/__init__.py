"""Faults that only show with several processes."""
