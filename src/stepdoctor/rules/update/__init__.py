"""Faults between the gradient and the weights."""
