"""Running a command and watching how much memory it takes."""

import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil

from citynav.errors import command_error
from citynav.machine import tied

_SAMPLE_S = 0.2


class Measured(NamedTuple):
    output: str
    peak_mb: float  # resident less shared, summed over the command and its children


def run_measured(
    command: Sequence[object], environment: Mapping[str, str] | None = None
) -> Measured:
    """If the command fails, its last line is raised."""
    pipe, peak = subprocess.PIPE, 0
    with psutil.Popen(
        tied(command), env=environment, stdout=pipe, stderr=pipe, text=True
    ) as process:
        try:
            while True:
                with suppress(subprocess.TimeoutExpired):
                    output, complaints = process.communicate(timeout=_SAMPLE_S)
                    break
                with suppress(psutil.NoSuchProcess):
                    sizes = [each.memory_info() for each in (process, *process.children(True))]
                    peak = max(peak, sum(size.rss - size.shared for size in sizes))
        finally:
            if process.poll() is None:
                process.terminate()
                process.communicate()
    if process.returncode:
        raise command_error(command[0], process.returncode, complaints)
    return Measured(output, peak / 1e6)
