"""What lets a script run unattended. docs/scheduling.md describes it as its users see it."""

from pipelines.job.cluster import connected
from pipelines.job.command import Script, script
from pipelines.job.exits import SettingsError
from pipelines.job.guard import HIGHER, LOWER, Rival
from pipelines.job.log import log
from pipelines.job.run import Job
from pipelines.job.settings import INPUT, POSITIVE, SEED, SHARE, Number
from pipelines.job.signals import Signals

__all__ = [
    "HIGHER",
    "INPUT",
    "LOWER",
    "POSITIVE",
    "SEED",
    "SHARE",
    "Job",
    "Number",
    "Rival",
    "Script",
    "SettingsError",
    "Signals",
    "connected",
    "log",
    "script",
]
