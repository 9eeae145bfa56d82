"""Running several Python processes at once, each with its share of the cores."""

import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

from citynav.compat import python_command
from citynav.errors import CitynavError, command_error
from citynav.machine import cores, tied
from citynav.user_classes import search_environment, trusted


class Jobs(ThreadPoolExecutor):
    """Threads that `run` modules. Leaving the context early stops them, and trainings save."""

    def __init__(self, jobs: int) -> None:
        super().__init__(jobs)
        threads = str(max(1, cores() // jobs))
        self._environment = os.environ | {"OMP_NUM_THREADS": threads, "OPENBLAS_NUM_THREADS": "1"}
        self._environment |= search_environment(trusted())
        self._started: list[subprocess.Popen] = []
        self._lock, self._stopping = threading.Lock(), False

    def run(self, module: str, *arguments: object) -> None:
        """If it fails, its last line is raised."""
        with self._lock:
            if self._stopping:
                raise CitynavError("stopped")
            process = subprocess.Popen(
                tied([*python_command(module), *arguments]),
                env=self._environment,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
            )
            self._started.append(process)
        _, complaints = process.communicate()
        if process.returncode:
            raise command_error(module, process.returncode, complaints)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._stopping = True
        for process in self._started:
            process.terminate()
        self.shutdown(cancel_futures=True)
