"""Train while a random node is killed again and again, then undisturbed, and compare the two.

Usage: python benchmarks/soak.py CITY OUT [MINUTES [SECONDS_BETWEEN_KILLS]]
"""

import json
import random
import shutil
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from citynav.learning.run import open_run

CITYNAV = (sys.executable, "-m", "citynav.cli")


def nodes_of(command: psutil.Popen) -> dict[str, psutil.Process]:
    lines = {child: child.cmdline() for child in command.children()}
    return {line[line.index("--ros-args") - 1]: child for child, line in lines.items() if line}


def private_mb(process: psutil.Process) -> int:
    size = process.memory_info()
    return round((size.rss - size.shared) / 1e6)


def train(city: str, out: Path, minutes: str, every_s: float, kills: bool) -> dict[str, object]:
    """Prints memory just before each kill."""
    rng, killed, start_s = random.Random(0), Counter(), time.monotonic()
    shm_before = shutil.disk_usage("/dev/shm").used

    def shm_mb() -> int:
        return round((shutil.disk_usage("/dev/shm").used - shm_before) / 1e6)

    command = psutil.Popen([*CITYNAV, "train", "--city", city, "--out", out, "--minutes", minutes])
    while True:
        with suppress(psutil.TimeoutExpired):
            assert command.wait(every_s) == 0
            break
        nodes = nodes_of(command)
        memory = {name: private_mb(each) for name, each in sorted(nodes.items())}
        memory |= {"command": private_mb(command), "shm": shm_mb()}
        victim = rng.choice(sorted(nodes)) if kills and nodes else None
        sample = {"minute": round((time.monotonic() - start_s) / 60), "mb": memory, "kill": victim}
        print(json.dumps(sample), flush=True)
        if victim:
            nodes[victim].kill()
            killed[victim] += 1
    wall_minutes = round((time.monotonic() - start_s) / 60, 1)
    score = json.loads(subprocess.check_output([*CITYNAV, "eval", out, "--json"]))
    return {
        "kills": killed,
        "wall_minutes": wall_minutes,
        "steps": open_run(out).progress.steps,
        "shm_left_mb": shm_mb(),
        "oracle_ratio": score["oracle_ratio"],
    }


def main(city: str, out: str, minutes: str = "30", every_s: str = "60") -> None:
    for name in ("disturbed", "undisturbed"):
        result = train(city, Path(out, name), minutes, float(every_s), kills=name == "disturbed")
        print(json.dumps({name: result}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
