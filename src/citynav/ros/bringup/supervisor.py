"""What becomes of a graph when one of its programs ends."""

import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from citynav.agents.checkpoint import list_checkpoints
from citynav.errors import EXPLAINED_STATUS, CitynavError
from citynav.learning.run import claimed
from citynav.ros.bringup.dds.shared_memory import check_shared_memory, clean_shared_memory
from citynav.ros.bringup.programs import (
    STATE_VARIABLE,
    TERMINATED_STATUS,
    NodeSpec,
    Program,
    claim_topics,
)
from citynav.ros.interfaces.parameters import TrainerParameters

MAX_FAILURES = 5
_FORGIVEN_S = 300.0


class Supervisor(ExitStack):
    """Holds the graph's topics and its run's folder until it is closed."""

    def __init__(self, programs: Sequence[Program]) -> None:
        super().__init__()
        given = (each.parameters for each in programs if isinstance(each, NodeSpec))
        self._runs = [Path(each.run) for each in given if isinstance(each, TrainerParameters)]
        self._failures: Counter[str] = Counter()
        self._counted_since_s, self._checkpoints = time.monotonic(), self._saved()
        with ExitStack() as claims:
            for run in self._runs:
                claims.enter_context(claimed(run))
            claims.enter_context(claim_topics(programs))
            clean_shared_memory()
            check_shared_memory(programs)
            state = claims.enter_context(tempfile.TemporaryDirectory(prefix="citynav-"))
            self.environment = {STATE_VARIABLE: state}
            self.push(claims.pop_all())
        self.callback(clean_shared_memory)

    def restarts(self, program: Program, status: int) -> bool:
        """Whether to start it again. One that has finished, or has said why it cannot, is not."""
        if not program.restartable or status in (0, EXPLAINED_STATUS):
            return False
        now_s, saved = time.monotonic(), self._saved()
        is_long_ago = not self._runs and now_s - self._counted_since_s > _FORGIVEN_S
        if saved != self._checkpoints or is_long_ago:
            self._failures.clear()
            self._counted_since_s, self._checkpoints = now_s, saved
        self._failures[program.label] += 1
        if self._failures[program.label] >= MAX_FAILURES:
            return False
        clean_shared_memory()
        with suppress(OSError):
            print(f"{_ending(program, status)}: starting it again", file=sys.stderr, flush=True)
        return True

    def check_end(self, program: Program, status: int) -> None:
        """Raise if a program that is not to be restarted has failed."""
        if self._failures[program.label] >= MAX_FAILURES:
            raise CitynavError(f"{_ending(program, status)}, and has failed {MAX_FAILURES} times")
        if status not in (0, -signal.SIGTERM, TERMINATED_STATUS):
            raise CitynavError(_ending(program, status))

    def _saved(self) -> list[list[Path]]:
        """A new checkpoint shows that training gets on between the failures."""
        return [list_checkpoints(run) for run in self._runs]


def _ending(program: Program, status: int) -> str:
    how = f"was ended by signal {-status}" if status < 0 else f"failed with status {status}"
    return f"the {program.label} node {how}"
