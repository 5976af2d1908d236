"""Runs a command so that it changes no file and reaches no other machine or server."""

from stepdoctor.experiments.sandbox.process import Outcome
from stepdoctor.experiments.sandbox.sandbox import NoSandbox, Sandbox

__all__ = ["NoSandbox", "Outcome", "Sandbox"]
