"""Faults in the autograd graph: cuts, dead ends and reuse."""
