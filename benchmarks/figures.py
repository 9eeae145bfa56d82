"""Measure every published figure, and write the manual's tables and pictures.

Usage: python benchmarks/figures.py DATA WORK [SECTION...]

DATA holds the data sets that docs/performance.md lists. Cities, runs and each section's results are
kept in WORK, and a section that has its results there is not measured again. Keep the machine idle.
The section `hosts` needs root, iproute2 and nftables.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from pavement_world import DOORS, HALF_WIDTH_M, NE, SW, N, S
from PIL import Image, ImageSequence
from scipy.ndimage import uniform_filter1d
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from citynav.agents.devices import fast_dtype
from citynav.evaluation.trials import TABLES
from citynav.learning.run import LOG_FOLDER, open_run
from citynav.machine import cores

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "docs/performance.md", ROOT / "docs/paper.md"]
NYU = "data/manhattan --center 40.731342,-73.996903"
FILM_FRAMES = 100  # the whole animation is too large for a README
Results = dict[str, Any]


def run(line: str) -> str:
    """Runs `citynav ...` or `python benchmarks/...`, and returns its standard output."""
    print(line, file=sys.stderr, flush=True)
    program, first, *rest = shlex.split(line)
    start = ["-m", "citynav.cli", first] if program == "citynav" else [ROOT / first]
    return subprocess.check_output([sys.executable, *start, *rest], text=True)


def last_json(line: str) -> Results:
    return json.loads(run(line).splitlines()[-1])


def city(name: str, source: str) -> None:
    if not Path(name).exists():
        run(f"citynav city import {source} {name}")


def train(name: str, options: str) -> Results:
    shutil.rmtree(name, ignore_errors=True)
    run(f"citynav train --out {name} {options}")
    progress = open_run(name).progress
    return {"steps": progress.steps, "minutes": progress.seconds / 60}


def score(name: str, options: str) -> Results:
    return json.loads(run(f"citynav eval {name} --json {options}"))


def nyu() -> None:
    city("nyu", f"{NYU} --max-nodes 2000")


def learning() -> Results:
    nyu()
    city("night", f"{NYU} --max-nodes 2000 --day 4")
    results = {}
    for preset in ("default", "guided", "mapped"):
        name, minutes = f"nyu-{preset}", "" if preset == "mapped" else "--minutes 10"
        results[preset] = train(name, f"--city nyu --config {preset} {minutes}") | {
            "night": score(name, f"--episodes 32 --visit night --animation {name}.gif"),
            "changes": score(name, "--episodes 8 --change mixed --change blank")["changes"],
            "curve": learning_curve(name) if minutes else None,
        }
    return results


def learning_curve(name: str) -> list[tuple[float, float]]:
    """Minutes of learning, and the goal reward for 1,000 steps."""
    events = EventAccumulator(f"{name}/{LOG_FOLDER}").Reload().Scalars("train/goal_reward")
    start_s = events[-1].wall_time - open_run(name).progress.seconds
    return [((each.wall_time - start_s) / 60, each.value) for each in events]


def collage() -> Results:
    for walk in ("day_right", "day_left", "night_right"):
        city(walk, f"data/collage/{walk}")
    agents = {
        "`default`": "--minutes 2",
        "`guided`": "--config guided --minutes 2",
        "`mapped`": "--config mapped",
        "`mapped`, encoder `dinov2`": "--config mapped --set network.encoder=dinov2",
        "`mapped`, encoder `dinov2_vlad`": "--config mapped --set network.encoder=dinov2_vlad",
    }
    results = {}
    for label, options in agents.items():
        train("collage", f"--city day_right {options}")
        episodes = 4 if "dinov2_vlad" in options else 16  # a CPU takes a minute for each
        visits = "--visit day_left --visit night_right"
        results[label] = score("collage", f"--episodes {episodes} {visits}")
    return results


def rewards() -> Results:
    city("small", f"{NYU} --max-nodes 400")
    unguided = train("unguided", "--city small --config unguided --minutes 15")
    board = train("board", "--config gridworld --minutes 3")
    return {
        "unguided": score("unguided", "--episodes 32") | unguided,
        "gridworld": score("board", "--episodes 1000") | board,
    }


def streets() -> Results:
    checks = {
        "london/score/teach": {"london/score/repeat": 25, "london/tune/repeat": 25},
        "walks/day_right": {"walks/night_right": 7.5},
    }
    results = {}
    for taught, repeats in checks.items():
        name = taught.partition("/")[0]
        city(name, f"data/{taught} --field-of-view 70")
        train(f"{name}-map", f"--city {name} --config mapped")
        for repeat, tolerance_m in repeats.items():
            options = f"--field-of-view 70 --tolerance {tolerance_m} --json"
            found = json.loads(run(f"citynav check {name}-map data/{repeat} {options}"))
            results[repeat] = found | {"taught": taught, "tolerance_m": tolerance_m}
    return results


def pavement() -> Results:
    command = "python benchmarks/pavement.py block --gps --seed 11"
    results = {"mapped": last_json(f"{command} --tracks tracks.json")}
    train("block-robot", "--city block/city --config robot --minutes 2")
    results["robot"] = last_json(f"{command} --run block-robot --trips 6")
    return results | {"tracks": json.loads(Path("tracks.json").read_text())}


def arrivals() -> Results:
    nyu()
    train("nyu-map", "--city nyu --config mapped")
    return last_json("python benchmarks/robot_goals.py nyu-map --goals 15")


def speed() -> Results:
    nyu()
    bench = "citynav bench --city nyu --seconds 5 --json --part in_process --part nodes --config"
    results = {preset: json.loads(run(f"{bench} {preset}")) for preset in ("default", "paper")}
    return results | {"peers": last_json("python benchmarks/peers/compare.py nyu peers")}


def hosts() -> Results:
    city("day_right", "data/collage/day_right")
    results: Results = {"actors": {}, "learners": {}}
    for kind, found in results.items():
        for line in run(f"python benchmarks/hosts.py {kind} day_right --minutes 2").splitlines():
            found.update(json.loads(line) if line.startswith("{") else {})
    return results


def experiments() -> Results:
    config = shlex.quote(str(ROOT / "benchmarks/experiments.yaml"))
    options = f"--config {config} --steps 150000 --seeds 2 --episodes 6"
    run(f"citynav experiments paper --source data/manhattan {options}")
    return json.loads(Path("paper/results.json").read_text())


SECTIONS: dict[str, Callable[[], Results]] = {
    each.__name__: each
    for each in (learning, collage, rewards, streets, pavement, arrivals, speed, hosts, experiments)
}


def conditions() -> Results:
    """The commit is the last that changed what is measured."""

    def git(*words: str) -> str:
        return subprocess.check_output(["git", *words, "src", "config"], cwd=ROOT, text=True)

    if git("status", "--porcelain"):
        raise SystemExit("commit your changes first, so that the figures can name their commit")
    details = dict(re.findall(r"(.+?)\s*: (.*)", Path("/proc/cpuinfo").read_text()))
    return {
        "Commit": git("log", "-1", "--format=%h").strip(),
        "Processor": f"{details['model name']}, family {details['cpu family']}",
        "Cores": cores(),
        "Precision": str(fast_dtype(torch.device("cpu"))).removeprefix("torch."),
        "Python": sys.version.split()[0],
        "PyTorch": str(torch.__version__),
    }


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, cells))} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def ratio(scores: Results) -> str:
    return f"{scores['oracle_ratio']:.2f} ± {scores['oracle_ratio_stderr']:.2f}"


def headline_table(results: Results) -> str:
    night = results["learning"]["default"]["night"]["oracle_ratio"]
    placed = results["streets"]["london/score/repeat"]["within_tolerance"]
    trips = results["pavement"]["mapped"]
    return table(
        ["Test", "Agent", "Pictures", "Result"],
        [
            [
                "Reward on an unseen night in Manhattan's streets, as a share of the oracle's",
                "`default`, after 10 minutes",
                "rendered",
                f"{night:.0%}",
            ],
            [
                "Frames placed within 25 m on London's streets, on another day and without GPS",
                "`mapped`",
                "photographs",
                f"{placed:.0%}",
            ],
            [
                f"Of {trips['trips']} simulated trips on a 2.5 m pavement, those that cleanly"
                " reach the door",
                "`mapped`",
                "rendered",
                trips["clean"],
            ],
        ],
    )


def score_tables(results: Results) -> dict[str, str]:
    def rewards_row(preset: str, measure: str, digits: int) -> list[object]:
        each = results["rewards"][preset]
        earned = (f"{each[name]:.{digits}f}" for name in (measure, f"oracle_{measure}"))
        return [f"`{preset}`", f"{each['steps']:,}", *earned, f"{each['fail_rate']:.2f}"]

    return {
        "learning": table(
            ["Preset", "Training pictures", "Night", "`mixed` changes", "`blank`"],
            (
                [f"`{preset}`", ratio(each["night"]["training_pictures"]), ratio(each["night"])]
                + [ratio(each["changes"][name]) for name in ("mixed", "blank")]
                for preset, each in results["learning"].items()
            ),
        ),
        "collage": table(
            ["Agent", "Training pictures", "From the path's other side", "By night"],
            (
                [label, ratio(each["training_pictures"]), *map(ratio, each["visits"].values())]
                for label, each in results["collage"].items()
            ),
        ),
        "rewards": table(
            ["Preset", "Steps", "Reward an episode", "The oracle's", "Share of trips that fail"],
            [rewards_row("unguided", "goal_reward", 0), rewards_row("gridworld", "return", 2)],
        ),
    }


def robot_tables(results: Results) -> dict[str, str]:
    def columns(sections: Results, formats: dict[str, str], corner: str) -> str:
        """A row for each section, with each column's format filled from its results."""
        rows = (
            [f"`{name}`", *(text.format(**each) for text in formats.values())]
            for name, each in sections.items()
        )
        return table([corner, *formats], rows)

    drivers = {preset: results["pavement"][preset] for preset in ("mapped", "robot")}
    streets = {
        "Mapped from": "`{taught}`",
        "Frames": "{frames}",
        "Within, m": "{tolerance_m}",
        "Placed": "{within_tolerance:.2f}",
        "Lost": "{lost:.2f}",
        "Sure and wrong": "{sure_and_wrong:.3f}",
        "Recall@1": "{recall}",
    }
    checks = {
        name: each | {"recall": f"{each['recall_at_1']:.2f}" if each["recall_at_1"] else ""}
        for name, each in results["streets"].items()
    }
    trips = {
        "Clean trips": "{clean} of {trips}",
        "False arrivals": "{false_arrivals}",
        "Contacts": "{contacts}",
        "Sideways, 95th percentile, m": "{aside_95_m:.2f}",
        "Furthest from the door, m": "{most_from_door_m:.2f}",
    }
    costs = {
        "Median, ms": "{latency_median_ms:.0f}",
        "99th percentile, ms": "{latency_99_ms:.0f}",
        "Private memory, MB": "{idle_private_mb}",
        "`/dev/shm`, MB": "{shared_mb}",
    }
    goals = {
        "Arrivals": "{arrived} of {goals}",
        "False arrivals": "{false_arrivals}",
        "Median position error, m": "{median_error_m:.1f}",
        "99th percentile, m": "{error_99_m:.1f}",
    }
    return {
        "streets": columns(checks, streets, "Checked on"),
        "pavement": columns(drivers, trips, "Preset"),
        "latency": columns({"mapped": drivers["mapped"]}, costs, "Preset"),
        "arrivals": columns({"mapped": results["arrivals"]}, goals, "Preset"),
    }


def speed_tables(results: Results) -> dict[str, str]:
    speed, modes = results["speed"], {"nodes": "through the nodes", "in_process": "in process"}
    return {
        "speed": table(
            ["Training", "Agent steps a second", "Peak memory, MB"],
            (
                [f"`{preset}`, {label}", *(f"{value:,}" for value in speed[preset][mode].values())]
                for preset in ("default", "paper")
                for mode, label in modes.items()
            ),
        ),
        "peers": table(
            ["Precision", "Sample Factory, steps a second", "citynav, steps a second", "Ratio"],
            (
                [precision, f"{peer:,}", f"{own:,}", f"{own / peer:.1f}"]
                for precision, (peer, own) in speed["peers"].items()
            ),
        ),
        "hosts": table(
            ["The other hosts run", "Steps", "Of those, theirs", "Most updates late", "Score"],
            (
                [
                    kind,
                    f"{each['steps']:,}",
                    f"{each['steps'] - each['steps_of_host_1']:,}",
                    f"{each['most_lag']:.0f}",
                    ratio(each),
                ]
                for kind, each in results["hosts"].items()
            ),
        ),
    }


def paper_tables(results: Results) -> dict[str, str]:
    trials = results["experiments"]

    def over_seeds(trial: str, measure: str, digits: int = 2) -> str:
        values = [seed[measure] for seed in trials[trial]]
        return f"{fmean(values):.{digits}f} ± {stdev(values):.{digits}f}"

    def share(trial: str) -> str:
        held_out, trained = (
            fmean(seed[measure] for seed in trials[trial])
            for measure in ("goal_reward", "train_reward")
        )
        return f"{held_out / trained:.0%}"

    tables = {
        name: table(
            ["Variant", "Score"],
            (
                [label, over_seeds(trial, "oracle_ratio")]
                for trial, label in TABLES[name].rows.items()
            ),
        )
        for name in ("architectures", "goal-codes", "transfer")
    }
    tables["held-out"] = table(
        ["Grid", "Reward for training goals", "For held-out goals", "Their share"],
        (
            [
                label,
                over_seeds(trial, "train_reward", 0),
                over_seeds(trial, "goal_reward", 0),
                share(trial),
            ]
            for trial, label in TABLES["held-out"].rows.items()
        ),
    )
    decoded = {
        "The agent's place, m": "position_{}_m",
        "The goal's place, m": "goal_{}_m",
        "The goal's direction, degrees": "direction_{}_deg",
    }
    tables["probes"] = table(
        ["Decoded", "Mean error", "By chance"],
        (
            [label, *(over_seeds("citynav", key.format(kind), 0) for kind in ("error", "chance"))]
            for label, key in decoded.items()
        ),
    )
    return tables


def draw_curves(learning: Results) -> Figure:
    figure = Figure((7, 3.2), layout="constrained")
    axes = figure.subplots()
    for preset in ("default", "guided"):
        minutes, reward = np.transpose(learning[preset]["curve"])
        label = f"{preset}: {learning[preset]['steps'] / 1e6:.1f} million steps"
        axes.plot(minutes, uniform_filter1d(reward, 9), label=label)
    axes.set(xlabel="Minutes of learning", ylabel="Goal reward for 1,000 steps", xlim=0, ylim=0)
    axes.legend(loc="upper left")
    return figure


def draw_tracks(tracks: list[list[list[float]]]) -> Figure:
    figure = Figure((7, 5), layout="constrained")
    axes = figure.subplots()
    margin = HALF_WIDTH_M * (1 + 1j)
    blocks = [(SW - margin, NE + margin, "0.9")]
    blocks += [(low + margin, high - margin, "0.55") for low, high in ((SW, N), (S, NE))]
    for low, high, grey in blocks:
        size = high - low
        axes.add_patch(Rectangle((low.real, low.imag), size.real, size.imag, color=grey))
    for track in map(np.array, tracks):
        [line] = axes.plot(*track.T, linewidth=1)
        axes.plot(*track[0], "o", color=line.get_color(), markersize=4)
    for name, door in DOORS.items():
        axes.plot(door.real, door.imag, "k*", markersize=9)
        axes.annotate(name, (door.real, door.imag), (14, 12), textcoords="offset points")
    axes.set(aspect="equal", xlabel="East, m", ylabel="North, m", xlim=(-3, 52), ylim=(-3, 35))
    return figure


def publish(results: Results, measured: Results) -> None:
    """Replaces the table that follows each `<!-- figures: NAME -->` in the pages."""
    tables = score_tables(results) | robot_tables(results)
    tables |= speed_tables(results) | paper_tables(results)
    tables["headline"] = headline_table(results)
    tables["conditions"] = table(list(measured), [list(measured.values())])
    marked = re.compile(r"(<!-- figures: (\S+) -->\n)(?:\|.*\n)*")
    for page in PAGES:
        page.write_text(marked.sub(lambda at: f"{at[1]}{tables[at[2]]}\n", page.read_text()))
    with Image.open("nyu-default.gif") as film:
        first, *rest = (frame.copy() for frame in islice(ImageSequence.Iterator(film), FILM_FRAMES))
    first.save(ROOT / "docs/images/drive.gif", append_images=rest, save_all=True)
    draw_curves(results["learning"]).savefig(ROOT / "docs/images/learning.png", dpi=110)
    draw_tracks(results["pavement"]["tracks"]).savefig(ROOT / "docs/images/tracks.png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("sections", nargs="*", help=f"measure only these: {', '.join(SECTIONS)}")
    options = parser.parse_args()
    if unknown := set(options.sections) - SECTIONS.keys():
        parser.error(f"there is no section {min(unknown)}")
    data, now = options.data.resolve(strict=True), conditions()
    options.work.mkdir(exist_ok=True)
    os.chdir(options.work)
    os.environ["CITYNAV_CACHE"] = str(Path("cache").absolute())
    record = Path("conditions.json")
    if not record.exists():
        Path("data").symlink_to(data)
        record.write_text(json.dumps(now))
    if json.loads(record.read_text()) != now:
        raise SystemExit(f"{options.work} was begun at another commit or on another machine")
    files = {name: Path(f"{name}.json") for name in SECTIONS}
    for name in options.sections or SECTIONS:
        if not files[name].exists():
            files[name].write_text(json.dumps(SECTIONS[name]()))
    if all(file.exists() for file in files.values()):
        publish({name: json.loads(file.read_text()) for name, file in files.items()}, now)


if __name__ == "__main__":
    main()
