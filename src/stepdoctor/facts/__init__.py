"""Plain records of what a run did: places, shapes and numbers, never a live tensor or frame."""

from stepdoctor.facts.events import (
    Backward,
    BadNumber,
    Batch,
    Clip,
    Crash,
    Gradients,
    ModeSwitch,
    Reseed,
    Review,
    Step,
    Survivors,
    Trace,
    ZeroGrad,
)
from stepdoctor.facts.parts import Layer, Loader, Optimizer, Weight
from stepdoctor.facts.requests import Influence, TraceAhead
from stepdoctor.facts.source import Place, Stack, innermost, outermost
from stepdoctor.facts.values import Value

__all__ = [
    "Backward",
    "BadNumber",
    "Batch",
    "Clip",
    "Crash",
    "Gradients",
    "Influence",
    "Layer",
    "Loader",
    "ModeSwitch",
    "Optimizer",
    "Place",
    "Reseed",
    "Review",
    "Stack",
    "Step",
    "Survivors",
    "Trace",
    "TraceAhead",
    "Value",
    "Weight",
    "ZeroGrad",
    "innermost",
    "outermost",
]
