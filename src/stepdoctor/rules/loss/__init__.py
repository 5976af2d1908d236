"""Losses that are given the wrong thing, or can't work."""
