"""Batches and labels that teach the wrong thing."""
