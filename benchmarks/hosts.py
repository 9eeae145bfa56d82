"""Train across three made-up hosts whose links lose 1% of their packets.

Usage, as root with iproute2 and nftables:
    python benchmarks/hosts.py actors CITY [TRAIN_OPTION ...]
    python benchmarks/hosts.py learners CITY [TRAIN_OPTION ...]

`actors`: host 1 trains, hosts 2 and 3 join, and host 3 is killed half-way and joins again.
`learners`: hosts 1 and 2 check that they match one learner, and then train one model.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from citynav.learning.run import LOG_FOLDER, open_run

CITYNAV = (sys.executable, "-m", "citynav.cli")
FIRST = "10.77.0.1"
# This hook comes before reassembly, so each fragment of a datagram is lost on its own.
LOSS = """table ip lossy { chain arriving {
    type filter hook prerouting priority -450
    iifname eth0 numgen random mod 100 == 0 counter drop
}; }"""


def name(host: int) -> str:
    return f"citynav-{os.getpid()}-{host}"


def ip(host: int, *lines: str) -> None:
    subprocess.run(
        ["ip", "-n", name(host), "-b", "-"], input="\n".join(lines), text=True, check=True
    )


@contextmanager
def network() -> Iterator[None]:
    """Host 0 is the switch. Nothing is linked to the real machine's network."""
    with ExitStack() as cleanup:
        for host in range(4):
            subprocess.run(["ip", "netns", "add", name(host)], check=True)
            cleanup.callback(subprocess.run, ["ip", "netns", "delete", name(host)])
        ip(0, "link add switch type bridge", "link set switch up")
        for host in (1, 2, 3):
            ip(0, f"link add port{host} type veth peer name eth0 netns {name(host)}")
            ip(0, f"link set port{host} master switch up")
            ip(
                host,
                f"address add 10.77.0.{host}/24 dev eth0",
                "link set eth0 up",
                "link set lo up",
            )
            nft = ["ip", "netns", "exec", name(host), "nft", "-f", "-"]
            subprocess.run(nft, input=LOSS, text=True, check=True)
        yield


@contextmanager
def running(host: int, *command: object) -> Iterator[subprocess.Popen]:
    """With shared memory of its own, so that only the network joins the hosts."""
    private = ["sh", "-c", 'mount -t tmpfs shm /dev/shm && exec "$@"', "sh"]
    with subprocess.Popen(
        ["ip", "netns", "exec", name(host), *private, *map(str, command)],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "eth0"},
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def actors(city: str, out: Path, train: list[object]) -> None:
    join = (*CITYNAV, "actors", FIRST, "--city", city, "--wait-s", 120)
    with running(1, *train, "--accept-actors") as trainer, running(2, *join) as stayer:
        with running(3, *join) as leaver:
            while trainer.poll() is None and not half_driven(out):
                time.sleep(2)
            leaver.kill()
        with running(3, *join):
            assert trainer.wait() == 0 and stayer.wait(180) == 0


def half_driven(out: Path) -> bool:
    if not (out / "checkpoints").is_dir():
        return False
    run = open_run(out)
    return run.progress.steps > 0 and run.progress.of_schedule(run.config) > 0.3


def learners(city: str, _out: Path, train: list[object]) -> None:
    match = [sys.executable, Path(__file__).with_name("learners_match.py"), city]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nnodes", 2]
    for port, command in enumerate((match, train), 29500):
        meet = [*torchrun, "--master-addr", FIRST, "--master-port", port, "--node-rank"]
        with running(1, *meet, 0, *command) as first, running(2, *meet, 1, *command) as second:
            assert first.wait() == second.wait() == 0


def report(out: Path) -> dict[str, object]:
    log = EventAccumulator(str(out / LOG_FOLDER)).Reload()
    run = open_run(out)

    def tenths(tag: str) -> list[float]:
        values = [event.value for event in log.Scalars(tag)]
        return [round(value, 2) for value in values[:: len(values) // 10 + 1]]

    switch = subprocess.check_output(["ip", "-n", name(0), "-s", "-j", "link", "show", "port1"])
    traffic = json.loads(switch)[0]["stats64"]
    rules = ["ip", "netns", "exec", name(1), "nft", "-j", "list", "ruleset"]
    counter = json.loads(subprocess.check_output(rules))["nftables"][-1]["rule"]["expr"][-2]
    return {
        "steps": run.progress.steps,
        "steps_of_host_1": run.progress.updates * run.config.batch_steps,
        "groups": tenths("train/groups"),
        "goal_reward": tenths("train/goal_reward"),
        "most_lag": max(event.value for event in log.Scalars("train/policy_lag_max")),
        "mb_to_host_1": round(traffic["tx"]["bytes"] / 1e6),
        "mb_from_host_1": round(traffic["rx"]["bytes"] / 1e6),
        "share_lost": round(counter["counter"]["packets"] / traffic["tx"]["packets"], 4),
    }


def main(kind: str, city: str, *options: str) -> None:
    with tempfile.TemporaryDirectory() as scratch, network():
        out = Path(scratch, "run")
        train = [*CITYNAV, "train", "--city", city, "--out", out, *options]
        {"actors": actors, "learners": learners}[kind](city, out, train)
        print(json.dumps(report(out)), flush=True)
        subprocess.run([*CITYNAV, "eval", out, "--episodes", "16", "--json"], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
