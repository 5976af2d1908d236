"""What a watch concludes: findings, and the report that holds them."""

from stepdoctor.findings.edits import Edit, Replacement
from stepdoctor.findings.report import (
    NO_STEP,
    Examination,
    Finding,
    LayerGradient,
    LearningVerdict,
    MemoryLine,
    ParameterSummary,
    PeakMemory,
    Related,
    Report,
    Sample,
    Severity,
    SplitSummary,
    TensorSummary,
    Trial,
)

__all__ = [
    "NO_STEP",
    "Edit",
    "Examination",
    "Finding",
    "LayerGradient",
    "LearningVerdict",
    "MemoryLine",
    "ParameterSummary",
    "PeakMemory",
    "Related",
    "Replacement",
    "Report",
    "Sample",
    "Severity",
    "SplitSummary",
    "TensorSummary",
    "Trial",
]
