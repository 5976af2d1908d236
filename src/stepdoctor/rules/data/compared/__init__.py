"""Differences in the data of two runs."""
