"""Puts the device's memory into the report."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from stepdoctor.facts import Place
from stepdoctor.findings import MemoryLine, Report
from stepdoctor.findings.units import size

if TYPE_CHECKING:
    from stepdoctor.observe.devices import Devices

_MOST_LINES = 50


def summarise_memory(report: Report, devices: "Devices", path_of: Callable[[Place], str]) -> None:
    """Fill in `report.memory` and `report.environment["peak memory"]`."""
    peak = devices.peak()
    if peak and peak[0]:
        report.environment["peak memory"] = f"{size(peak[0])} of {size(peak[1])}"
    report.memory = [
        MemoryLine(path_of(place), place.line, portion.nbytes, portion.label, place.text)
        if (place := portion.place)
        else MemoryLine(None, None, portion.nbytes, portion.label)
        for portion in devices.portions()[:_MOST_LINES]
        if portion.nbytes
    ]
