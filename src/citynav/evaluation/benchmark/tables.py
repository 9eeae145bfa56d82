"""The paper's experiments: which runs they need, and the tables that they fill."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from citynav.evaluation.metrics import Measures, summarise

# The first is the target. The paper's other regions lie outside the public Manhattan graph.
MANHATTAN_CENTERS = {
    "nyu": (40.731342, -73.996903),
    "midtown": (40.756889, -73.986147),
    "chelsea": (40.746500, -74.001400),
    "kips-bay": (40.742300, -73.980100),
}


@dataclass(frozen=True)
class Trial:
    settings: tuple[str, ...] = ()
    in_target: bool = True
    in_others: bool = False
    source: str | None = None  # the trial that it transfers from
    probes: bool = False


# The longest come first, so that no core is left to finish one alone.
TRIALS = {
    "joint": Trial(in_others=True),
    "pretrained": Trial(in_target=False, in_others=True),
    "pretrained-no-skip": Trial(("network.skip=false",), in_target=False, in_others=True),
    "citynav": Trial(probes=True),
    "no-skip": Trial(("network.skip=false",)),
    "no-heading": Trial(("network.heading=false",)),
    "goalnav-heading": Trial(("network.architecture=goalnav",)),
    "goalnav": Trial(("network.architecture=goalnav", "network.heading=false")),
    "no-vision": Trial(("network.vision=false",)),
    "landmarks-half": Trial(("task.landmark_density=0.5",)),
    "landmarks-quarter": Trial(("task.landmark_density=0.25",)),
    "landmarks-eighth": Trial(("task.landmark_density=0.125",)),
    "scalars": Trial(("task.goal_code=scalars",)),
    "binned": Trial(("task.goal_code=binned",)),
    "no-goal": Trial(("task.goal_code=none",)),
    "fine": Trial(("task.held_out=fine",)),
    "medium": Trial(("task.held_out=medium",)),
    "coarse": Trial(("task.held_out=coarse",)),
    "transfer": Trial(source="pretrained"),
    "transfer-no-skip": Trial(source="pretrained-no-skip"),
}


@dataclass(frozen=True)
class Table:
    title: str
    rows: dict[str, str]  # labels by trial
    columns: tuple[str, ...] = ("oracle_ratio", "goal_reward", "fail_rate", "spl")


TABLES = {
    "architectures": Table(
        "Architectures",
        {
            "citynav": "CityNav",
            "no-skip": "CityNav, no skip connection",
            "no-heading": "CityNav, no heading head",
            "goalnav-heading": "GoalNav with a heading head",
            "goalnav": "GoalNav",
            "no-vision": "CityNav, no vision",
        },
    ),
    "goal-codes": Table(
        "Goal codes",
        {
            "citynav": "Landmarks",
            "landmarks-half": "Half of the landmarks",
            "landmarks-quarter": "A quarter of the landmarks",
            "landmarks-eighth": "An eighth of the landmarks",
            "scalars": "Lat/long scalars",
            "binned": "Lat/long binned",
            "no-goal": "No goal",
        },
    ),
    "held-out": Table(
        "Held-out goals",
        {"fine": "Fine", "medium": "Medium", "coarse": "Coarse"},
        (
            "share_held_out",
            "train_reward",
            "goal_reward",
            "oracle_ratio",
            "fail_rate",
            "half_trip_steps",
        ),
    ),
    "transfer": Table(
        "Single, joint and transfer",
        {
            "citynav": "Single city",
            "joint": "Joint",
            "transfer": "Transfer",
            "transfer-no-skip": "Transfer, no skip connection",
        },
        ("oracle_ratio", "of_single", "fail_rate", "spl"),
    ),
    "probes": Table(
        "Probes",
        {"citynav": "CityNav"},
        (
            "position_error_m",
            "position_chance_m",
            "goal_error_m",
            "goal_chance_m",
            "direction_error_deg",
            "direction_chance_deg",
        ),
    ),
}


def trials_for(tables: Sequence[str]) -> list[str]:
    """Each after the trial that it transfers from."""
    shown = {name for table in tables for name in TABLES[table].rows}
    return [name for name in TRIALS if name in shown | {TRIALS[s].source for s in shown}]


def check_scores(trial: str, scores: Mapping[str, object]) -> None:
    """Raise unless stored `scores` hold what the trial's rows show."""
    columns = {name for table in TABLES.values() if trial in table.rows for name in table.columns}
    for name in sorted((columns | {"goal_reward"}) - {"of_single"}):
        value = scores[name]
        if value is not None and not (isinstance(value, int | float) and abs(value) < 1e100):
            raise ValueError(f"its {name} is not a finite number")


def markdown(tables: Sequence[str], results: Mapping[str, Sequence[Measures]]) -> str:
    """`results` has each trial's measures, seed by seed."""
    lines = []
    for table in (TABLES[name] for name in tables):
        lines += [f"## {table.title}", "", _row(["", *table.columns])]
        lines.append(_row(["---"] * (len(table.columns) + 1)))
        for trial, label in table.rows.items():
            seeds = results[trial]
            if "of_single" in table.columns:
                seeds = list(map(_against_single, seeds, results["citynav"]))
            lines.append(_row([label, *(summarise(seeds, column) for column in table.columns)]))
        lines.append("")
    return "\n".join(lines)


def _against_single(measures: Measures, single: Measures) -> Measures:
    reward, single_reward = measures["goal_reward"] or 0.0, single["goal_reward"]
    return measures | {"of_single": reward / single_reward if single_reward else None}


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"
