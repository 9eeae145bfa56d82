"""The manual's examples and links, and the commands' help."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import click
import pytest

from citynav.city.store import open_city, write_city
from citynav.cli.main import citynav
from citynav.learning.in_process import train_in_process
from citynav.learning.runs.preparation import prepare_run
from citynav.ros.bringup.launch_arguments import declarations

ROOT = Path(__file__).parents[1]
PAGES = {page.stem: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
ONLY_PARSED = ("city import", "play", "actors", "experiments", "bench", "report", "check")
"""They need outside data, a terminal, another host or minutes, and have tests of their own."""
WALK_THROUGHS = ("first-agent", "recording-to-robot", "extending")
"""All of their `citynav` commands are run."""
BUDGETS = {
    "city generate": "--nodes 100",
    "train": "--steps 1 --set world.agents=2 --set learner.unroll_steps=2",
    "eval": "--episodes 1",
    "report": "--episodes 1 --no-animation",
    "check": "--spacing 20",
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


def command_lines(block):
    """Without comments, and without what the shell would do with their output."""
    lines = block.replace("\\\n", "").splitlines()
    found = (re.match(r"(?:torchrun .*? )?citynav ([^#>&]*)", line) for line in lines)
    return [each[1].strip() for each in found if each]


def parse(command, words):
    if isinstance(command, click.Group):
        return parse(command.commands[words[0]], words[1:])
    return command.make_context(command.name, words).params


def commands_under(group):
    for command in group.commands.values():
        yield from commands_under(command) if isinstance(command, click.Group) else [command]


@pytest.fixture(scope="module")
def things(tmp_path_factory, village, small):
    """Cities, a run and files, by the names under which the examples take them for granted."""
    folder = tmp_path_factory.mktemp("manual")
    names = ["town", "city", "nyu", "london", "midtown", "chelsea", "night", "village"]
    for shade, name in enumerate([*names, "village-overcast"]):
        shape = village.panoramas.shape[1:]
        pictures = village.panoramas ^ shade
        write_city(
            folder / name, village.graph, village.landmarks, pictures, shape, village.scene()
        )

    def write_home(home, shade, **more):
        write_city(home, village.graph, village.landmarks, village.panoramas ^ shade, shape, **more)

    write_home(folder / "home", 9, add_to=lambda draft: write_home(draft / "visits" / "2", 10))
    settings = [*small, "task.held_out=fine", "task.goal_radius_m=20"]
    train_in_process(
        prepare_run(folder / "run", None, settings, cities=[str(folder / "town")], steps=1)
    )
    (folder / "mine.yaml").write_text(blocks("training", "yaml")[0])
    (folder / "midtown.osm.pbf").touch()
    (folder / "stops.csv").write_text("{},{}\n".format(*village.landmarks[0]))
    return folder


@pytest.fixture
def desk(things, tmp_path):
    for thing in things.iterdir():
        (tmp_path / thing.name).symlink_to(thing)
    return tmp_path


def save_modules(page, folder):
    """Those that the page tells its reader to save and import. Returns the other blocks."""
    scripts = []
    for block in blocks(page, "python"):
        if name := re.match(r"# (my_\w+\.py)\n", block):
            (folder / name[1]).write_text(block)
        else:
            scripts.append(block)
    return scripts


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_python_examples_run(page, desk, monkeypatch):
    monkeypatch.chdir(desk)
    monkeypatch.setattr("citynav.evaluation.episodes.EPISODE_STEPS", 50)
    for block in save_modules(page, desk):
        names = {}
        exec(re.sub(r"steps=\d+_000", "steps=64", block), names)
        results = {"scores", "losses"} if page == "extending" else {"reward", "rewards"}
        assert names.keys() & results


def record(page, folder):
    """Makes the recordings that the page makes, with a smaller camera."""
    lines = re.findall(r"^python \.\./(\S+ record .*)", PAGES[page].read_text(), re.MULTILINE)
    for script, *words in map(shlex.split, lines):
        names = runpy.run_path(str(ROOT / script))
        options = names["parser"]().parse_args([*words, "--size", "64", "48", "--step", "8"])
        names["record"](folder / options.out, options)
    return bool(lines)


@pytest.mark.parametrize("page", [p for p in PAGES if any(map(command_lines, blocks(p, "sh")))])
def test_commands_run(page, desk, command, monkeypatch, brief_extraction):
    """Nodes are not started: a training runs in process, and a drive stops once it is planned."""
    pytest.importorskip("rclpy")
    planned, town = [], open_city(desk / "town")
    monkeypatch.setattr(
        "citynav.ros.bringup.processes.run_graph", lambda nodes, _: planned.append(nodes)
    )
    monkeypatch.setattr("citynav.evaluation.episodes.EPISODE_STEPS", 50)
    monkeypatch.setattr("citynav.evaluation.probes._UPDATES", 10)
    place = "{},{}".format(*town.landmarks[0])
    save_modules(page, desk)
    is_recorded = record(page, desk)
    for line in (line for block in blocks(page, "sh") for line in command_lines(block)):
        line = line if is_recorded else re.sub(r"(?<=--goal )\S+", place, line)
        line = line.replace("=ID", f"={open_city(desk / 'town').graph.ids[0]}")
        given = parse(citynav, shlex.split(line))
        if line.startswith(ONLY_PARSED) and page not in WALK_THROUGHS:
            continue
        if (out := given.get("out")) and (desk / out).is_symlink():
            (desk / out).unlink()
        elif out and (desk / out).is_dir():
            shutil.rmtree(desk / out)
        if line.startswith("train"):
            line = re.sub(r" --(accept-actors|(minutes|display) \S+)", "", line) + " --in-process"
            # Each city's features take seconds, and the pages train in many.
            if not re.search("encoder|mapped|transfer", line) and page != "first-agent":
                line += " --set network.encoder=paper"
        line += "".join(f" {more}" for name, more in BUDGETS.items() if line.startswith(name))
        status, _, errors = command(line)
        assert status == 0, f"{line}: {errors}"
        assert not line.startswith(("drive", "robot")) or planned.pop()


@pytest.mark.parametrize("page", PAGES)
def test_links_and_named_files_exist(page):
    text = PAGES[page].read_text()
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = PAGES[page].parent / path if path else PAGES[page]
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles], anchor
    files = re.findall(r"\b(?:benchmarks|config|examples|tests)/[\w/-]+\.\w+", text)
    files += [f"launch/{name}" for name in re.findall(r"\w+\.launch\.py", text)]
    files += [
        f"src/citynav/{name}" for name in re.findall(r"`((?:envs|agents|learning)/\S+\.py)`", text)
    ]
    assert [name for name in files if not (ROOT / name).exists()] == []


@pytest.mark.parametrize("each", list(commands_under(citynav)), ids=lambda each: each.name)
def test_help_explains_every_option(each):
    assert not each.get_short_help_str(62).endswith("...")
    assert all(param.help for param in each.params if isinstance(param, click.Option))


@pytest.mark.parametrize("page", PAGES)
def test_launch_lines_name_real_arguments(page):
    text = PAGES[page].read_text().replace("\\\n", "")
    for file, rest in re.findall(r"ros2 launch citynav (\w+)\.launch\.py([^`\n]*)", text):
        named = {word.partition(":=")[0] for word in shlex.split(rest, True) if ":=" in word}
        assert named <= declarations(file.replace("gridworld", "train")).keys()
