"""Turns the details of two runs into the cause of their difference."""
