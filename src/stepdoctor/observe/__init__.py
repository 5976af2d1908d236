"""Turns what a run does into facts. Everything here but `tracebacks` needs torch."""
