"""SIGKILL a training around its checkpoint writes, and resume it each time.

Usage: python benchmarks/checkpoint_kills.py CITY [KILLS]

Ctrl-C starts a write. The kill comes a random time after the draft appears, up to twice as long
as the first write took. The nodes' trainer saves with the same code as `--in-process`.
"""

import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from citynav.agents.checkpoint import list_checkpoints, load_checkpoint
from citynav.files import draft_of
from citynav.learning.run import LOG_FOLDER, open_run

CITYNAV = (sys.executable, "-m", "citynav.cli")


def until(done: Callable[[], object], process: subprocess.Popen) -> None:
    while not done():
        assert process.poll() is None or done(), "the training ended by itself"
        time.sleep(0.0002)


def kill_once(out: Path, after_s: float | None) -> tuple[str, float]:
    """Where the kill fell, and how long after the draft appeared. With None, on the rename."""
    logs, newest = set((out / LOG_FOLDER).iterdir()), list_checkpoints(out)[-1]
    path = newest.with_stem(f"{int(newest.stem) + 1:08}")
    draft = draft_of(path)
    stale = draft.exists() and draft.stat().st_mtime_ns

    def begun() -> bool:
        try:
            return draft.stat().st_mtime_ns != stale
        except FileNotFoundError:
            return path.exists()

    resume = [*CITYNAV, "train", "--out", out, "--resume", "--in-process", "--minutes", "60"]
    with subprocess.Popen(resume) as process:
        until(lambda: set((out / LOG_FOLDER).iterdir()) != logs, process)
        time.sleep(1.5)
        process.send_signal(signal.SIGINT)
        until(begun, process)
        begun_s = time.monotonic()
        until(
            lambda: path.exists() if after_s is None else time.monotonic() > begun_s + after_s,
            process,
        )
        process.kill()
        took_s = time.monotonic() - begun_s
    return "after the rename" if path.exists() else "during the write", took_s


def check(out: Path, steps_before: int) -> int:
    """Every checkpoint opens, nothing has gone back, and the optimiser is at the same update."""
    for path in list_checkpoints(out):
        load_checkpoint(path)
    run = open_run(out)
    counts = run.weights.under("optimisers.learner.")
    assert {int(v) for k, v in counts.items() if k.endswith(".step")} == {run.progress.updates}
    assert run.progress.steps == run.progress.updates * run.config.batch_steps >= steps_before
    return run.progress.steps


def main(city: str, kills: str = "50") -> None:
    rng, fell = random.Random(0), Counter()
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "run")
        first = ["--city", city, "--out", out, "--steps", "1280", "--in-process"]
        subprocess.run([*CITYNAV, "train", *first], check=True)
        _, write_s = kill_once(out, None)
        steps = check(out, 0)
        for _ in range(int(kills)):
            fell[kill_once(out, rng.uniform(0, 2 * write_s))[0]] += 1
            steps = check(out, steps)
        subprocess.run([*CITYNAV, "eval", out, "--episodes", "4", "--json"], check=True)
    print(json.dumps({"kills": fell, "write_ms": round(1000 * write_s), "steps": steps}))


if __name__ == "__main__":
    main(*sys.argv[1:])
