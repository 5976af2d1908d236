"""Indices that are out of range."""
