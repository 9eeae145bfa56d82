"""`citynav play`, which drives an agent from the keyboard."""

import os
import re
import shutil
import sys
import termios
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click
import numpy as np

from citynav.cli.options import PATH, SEED, trust_option
from citynav.errors import CitynavError

if TYPE_CHECKING:
    from citynav.envs.simulation import AnySimulation, Simulation

_ESCAPE = re.compile(r"\x1b[\[O][0-9;]*(.)")
_ARROWS = {"A": "w", "B": "s", "D": "a", "C": "d"}
_CITY_KEYS, _CITY_HELP = "waAdD", "w forward, a/d turn, A/D turn far, q quit"
_GRID_KEYS, _GRID_HELP = " wsad", "w/a/s/d or arrows move, space waits, q quit"


@click.command(short_help="Drive GridWorld, or a city, from the keyboard.")
@click.option("--city", type=PATH, help="Drive in this city, and not on GridWorld.")
@click.option("--config", metavar="PRESET_OR_YAML", help="For its board or its task's settings.")
@click.option("--seed", type=SEED, default=0, help="Decides the starts and the goals.")
@trust_option
def play(city: Path | None, config: str | None, seed: int) -> None:
    """Drive GridWorld, or a city, from the keyboard in this terminal."""
    from citynav.city.store import open_city
    from citynav.envs.grid import draw_board
    from citynav.envs.simulation import GridSimulation, Simulation
    from citynav.envs.world import WorldSettings
    from citynav.learning.config import RunConfig, config_layer, merge
    from citynav.settings import validate

    layer = config_layer(config or ("unguided" if city else "gridworld"))
    if not city and not layer.get("gridworld"):
        raise CitynavError(f"--config {config} has no board: give --city too")
    settings = validate(RunConfig, merge(layer, {"cities": [str(city)] if city else []}))
    if not sys.stdin.isatty():
        raise CitynavError("play needs a terminal to read keys from")
    if settings.gridworld:
        world = WorldSettings(episode_steps=settings.world.episode_steps)
        grid = GridSimulation(settings.gridworld, world, seed)
        _loop(grid, lambda: draw_board(grid.batch), _GRID_KEYS, _GRID_HELP)
    else:
        streets = Simulation(open_city(settings.cities[0]), WorldSettings(), settings.task, seed)
        _loop(streets, lambda: _draw_street(streets), _CITY_KEYS, _CITY_HELP)


@contextmanager
def _keys_at_once() -> Iterator[None]:
    """Keep the terminal unbuffered, since `click.getchar` drops keys pressed while drawing."""
    before = termios.tcgetattr(sys.stdin)
    tty.setcbreak(sys.stdin)
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, before)


@_keys_at_once()
def _loop(now: "AnySimulation", draw: Callable[[], str], keys: str, help_text: str) -> None:
    """Run the game. `keys` has one key for each action, in the actions' order."""
    steps, total = 0, 0.0
    while True:
        news = "  arrived!" if now.task_step.goal_reward[0] else ""
        news += "  episode over: move to start again" if now.poses.last[0] else ""
        screen = f"{draw()}\nstep {steps}  reward {total:.1f}{news}\n{help_text}"
        click.clear()
        click.echo(screen)
        pressed = os.read(sys.stdin.fileno(), 1024).decode(errors="ignore") or "q"
        for key in _ESCAPE.sub(lambda escape: _ARROWS.get(escape[1], ""), pressed):
            if key == "q":
                return
            if key in keys:
                now.step(np.array([keys.index(key)]))
                steps, total = steps + 1, total + now.task_step.reward[0]
                if now.poses.first[0]:
                    steps, total = 0, 0.0


def _draw_street(now: "Simulation") -> str:
    """Draw the view in half blocks, two pixels to a character, with a hint that no agent gets."""
    import cv2

    from citynav.city.geodesy import bearing_deg, wrap_deg

    columns, lines = shutil.get_terminal_size()
    rows = max(1, min(42, columns // 2, lines - 4))
    pixels = cv2.resize(now.views()[0], (2 * rows, 2 * rows), interpolation=cv2.INTER_AREA).tolist()
    picture = [
        "".join(
            click.style("▀", fg=tuple(a), bg=tuple(b)) for a, b in zip(upper, lower, strict=True)
        )
        for upper, lower in zip(pixels[::2], pixels[1::2], strict=True)
    ]
    xy_m = now.city.graph.xy_m
    offset_m = xy_m[now.task_step.goal_node[0]] - xy_m[now.poses.node[0]]
    turn_deg = wrap_deg(bearing_deg(offset_m) - now.poses.bearing_deg[0])
    side = "right" if turn_deg > 0 else "left"
    hint = f"goal {np.hypot(*offset_m):.0f} m away, {abs(turn_deg):.0f} degrees to the {side}"
    return "\n".join([*picture, hint])
