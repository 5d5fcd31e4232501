"""The run folder, resume, and local or distributed execution. See docs/architecture.md."""

from counterprobe.options import Study
from counterprobe.runs.folder import REPLIES, SAMPLES, StoredRun
from counterprobe.runs.results import Finding, Outcome, Result, Skip
from counterprobe.runs.work import Job, Task, Work

__all__ = [
    "REPLIES",
    "SAMPLES",
    "Finding",
    "Job",
    "Outcome",
    "Result",
    "Skip",
    "StoredRun",
    "Study",
    "Task",
    "Work",
]
