"""What a watch concludes: findings, and the report that holds them."""

from stepdoctor.findings.report import (
    FORMAT_VERSION,
    Finding,
    LayerGradient,
    MemoryLine,
    Related,
    Report,
    Sample,
    Severity,
)

__all__ = [
    "FORMAT_VERSION",
    "Finding",
    "LayerGradient",
    "MemoryLine",
    "Related",
    "Report",
    "Sample",
    "Severity",
]
