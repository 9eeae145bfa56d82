"""Time preset `paper` beside Sample Factory's APPO and RLlib's IMPALA, one after the other.

Usage: python benchmarks/peers/compare.py CITY FOLDER [--tune] [--rllib]

Each peer is installed into its own environment under FOLDER, once. `--tune` tries every setting
listed here, and not only the fastest. RLlib is the slower, so it runs only with `--rllib`.
"""

import json
import os
import subprocess
import sys
from itertools import product
from pathlib import Path

from citynav.evaluation.bench import run_measured
from citynav.machine import cpu_flags

HERE = Path(__file__).parent
PACKAGES = {"appo": "sample-factory==2.1.1", "impala": "ray[rllib]==2.61.0"}
# The fastest comes first.
SETTINGS = {
    "appo": ["--agents 128", "--agents 64 --batch-unrolls 8", "--agents 128 --workers 1"],
    "impala": ["--agents 32 --workers 1", "--agents 64 --workers 1", "--agents 64 --workers 0"],
}
# What citynav asks of glibc for itself.
MALLOC = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1),
    "MALLOC_TOP_PAD_": str(2**26),
}
RAY_KEEPS_TO_THIS_MACHINE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def install(package: str, environment: Path) -> Path:
    python, done = environment / "bin" / "python", environment / ".installed"
    if not done.exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        pinned = ["--constraint", HERE.parents[1] / "constraints.txt", "torch"]
        subprocess.run([python, "-m", "pip", "install", "-q", *pinned, package], check=True)
        done.touch()
    return python


def main(city: str, folder: str, *flags: str) -> None:
    peers = list(PACKAGES) if "--rllib" in flags else ["appo"]
    pythons = {peer: install(PACKAGES[peer], Path(folder, peer)) for peer in peers}
    environment = os.environ | MALLOC | RAY_KEEPS_TO_THIS_MACHINE
    fastest = {"float32": 0} | ({"bfloat16": 0} if "avx512_bf16" in cpu_flags() else {})
    for peer in peers:
        settings = SETTINGS[peer]
        for setting, precision in product(settings if "--tune" in flags else settings[:1], fastest):
            options = setting + " --bf16" * (precision == "bfloat16")
            command = [pythons[peer], HERE / f"{peer}.py", *options.split()]
            output, peak_mb = run_measured(command, environment)
            result = next(line for line in output.splitlines() if line.startswith('{"steps'))
            rate = json.loads(result)["steps_per_second"]
            fastest[precision] = max(fastest[precision], rate)
            print(f"{peer} {options}: {rate:,} steps/s, {peak_mb:,.0f} MB", flush=True)
    bench = [sys.executable, "-m", "citynav.cli", "bench", "--city", city, "--device", "cpu"]
    # A trained agent's views hardly repeat, so none is reused here either.
    bench += ["--part=nodes", "--seconds=10", "--json", "--set=learner.reuse_features=false"]
    rates = {}
    for precision, peer_rate in fastest.items():
        asked = {"CITYNAV_PRECISION": "float32" if precision == "float32" else "auto"}
        rate, peak_mb = json.loads(run_measured(bench, os.environ | asked).output)["nodes"].values()
        print(
            f"citynav in {precision}: {rate:,} steps/s, {peak_mb:,} MB,"
            f" {rate / peer_rate:.1f} times the faster peer"
        )
        rates[precision] = peer_rate, rate
    print(json.dumps(rates))


if __name__ == "__main__":
    main(*sys.argv[1:])
