"""Running several citynav commands at once."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from citynav.errors import CitynavError, command_error
from citynav.machine import cores, tied


class Commands(ThreadPoolExecutor):
    """Threads that `run` commands. Leaving the context early stops them, and trainings save."""

    def __init__(self, jobs: int) -> None:
        super().__init__(jobs)
        threads = str(max(1, cores() // jobs))
        self._environment = os.environ | {"OMP_NUM_THREADS": threads, "OPENBLAS_NUM_THREADS": "1"}
        self._started: list[subprocess.Popen] = []
        self._lock, self._stopping = threading.Lock(), False

    def run(self, *arguments: object) -> str:
        """The command's standard output. If it fails, its last line is raised."""
        with self._lock:
            if self._stopping:
                raise CitynavError("stopped")
            process = subprocess.Popen(
                tied([sys.executable, "-P", "-m", "citynav.cli", *arguments]),
                env=self._environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            self._started.append(process)
        output, complaints = process.communicate()
        if process.returncode:
            raise command_error(arguments[0], process.returncode, complaints)
        return output

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._stopping = True
        for process in self._started:
            process.terminate()
        self.shutdown(cancel_futures=True)
