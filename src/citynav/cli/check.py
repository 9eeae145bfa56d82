"""`citynav check`."""

import logging
from pathlib import Path
from typing import Any

import click

from citynav.city.view_sizes import Band
from citynav.cli.city_import import recording_options
from citynav.cli.options import (
    PATH,
    SEED,
    Coordinates,
    device_option,
    finite,
    json_option,
    print_summary,
    trust_option,
)
from citynav.errors import CitynavError

_MAP_FORMATS = ("png", "svg", "pdf")


@click.command(short_help="Try a run's localiser on a recording, before any robot moves.")
@click.argument("run", type=PATH)
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True, type=PATH)
@click.option(
    "--tolerance",
    "tolerance_m",
    metavar="M",
    type=click.FloatRange(0, min_open=True),
    default=7.5,
    callback=finite,
    help="How far from the recording's own position an estimate may be.",
)
@click.option(
    "--map", "map_file", type=PATH, help="Where to draw the weak streets; by default RUN/check.png."
)
@click.option("--city", type=PATH, help="The city, if it has moved or the run knows several.")
@click.option(
    "--spacing",
    type=click.FloatRange(0, 100),
    default=1.0,
    callback=finite,
    help="Metres between the frames that are replayed.",
)
@click.option("--bbox", type=Coordinates("S,W,N,E"), help="Of the source panoramax.")
@recording_options
@click.option("--seed", type=SEED, default=0, help="Of the odometry's errors and of the filter.")
@device_option
@json_option
@trust_option
def check(
    run: Path,
    sources: tuple[Path, ...],
    tolerance_m: float,
    map_file: Path | None,
    city: Path | None,
    seed: int,
    device: str,
    as_json: bool,
    **reading: Any,
) -> None:
    """Replay SOURCE, any recording that `citynav city import` reads, to the localiser of RUN.

    It tells in what share of the frames a robot without GPS would have known its place, been
    lost, or been sure and wrong, how often one frame's best match is right, and how far it would
    have erred sideways. The recording's own positions are taken as the truth.
    """
    from citynav.agents.devices import pick_device
    from citynav.evaluation.policies import one_trained_agent
    from citynav.files import replace_file
    from citynav.importers.kinds import checked_kinds, checked_reading, open_recordings
    from citynav.importers.source import Skipped
    from citynav.learning.run import open_run
    from citynav.progress import progress_bar
    from citynav.robot.check import check_frames, replay
    from citynav.robot.check_figures import draw_matches, draw_weak_streets
    from citynav.robot.recognition import recogniser_of

    map_file, skipped = map_file or run / "check.png", Skipped()
    if (map_format := map_file.suffix[1:].lower()) not in _MAP_FORMATS:
        raise CitynavError(f"--map {map_file}: its name must end in .png, .svg or .pdf")
    opened, how = open_run(run), checked_reading(**reading)
    kinds = checked_kinds(sources, how, maps=False)
    if opened.weights.board:
        raise CitynavError(f"{run} learned GridWorld, and a recording needs a city")
    agent = one_trained_agent(opened, pick_device(device), city)
    recogniser = recogniser_of(opened, agent.city, agent.device)
    with open_recordings(kinds, how, skipped, Band.of(agent.city.panoramas)) as recordings:
        frames = progress_bar(
            replay(recordings, how, agent.city, skipped), "replaying", None, unit=" frames"
        )
        found = check_frames(frames, recogniser, tolerance_m, seed)
    for line in filter(None, [*skipped.lines(), found.warning(agent.city)]):
        logging.getLogger(__name__).warning(line)
    print_summary(found.summary(), as_json)
    title = f"{run.resolve().name} on {', '.join(each.resolve().name for each in sources[:3])}"
    replace_file(map_file, draw_weak_streets(agent.city, found, title, map_format))
    matches_file = map_file.with_stem(f"{map_file.stem}-matches")
    replace_file(matches_file, draw_matches(recogniser, found, title, map_format))
    click.echo(f"the weak streets are in {map_file}, and some matches in {matches_file}", err=True)
