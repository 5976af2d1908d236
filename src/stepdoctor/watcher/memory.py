"""Puts the device's memory into the report."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from stepdoctor.facts import Place
from stepdoctor.findings import Report

if TYPE_CHECKING:
    from stepdoctor.observe.devices import Devices


def summarise_memory(report: Report, devices: "Devices", path_of: Callable[[Place], str]) -> None:
    """Fill in `report.memory` and `report.environment["peak memory"]`."""
