"""Tensors on the wrong device, or no device at all."""
