"""The manual's examples and links, and the commands' help."""

import re
import runpy
import shlex
from pathlib import Path

import click
import pytest

from citynav.cli.main import citynav
from citynav.learning.config import asked_layer, assignments_layer, merge
from citynav.learning.preparation import new_config
from citynav.ros.bringup.launching import declarations
from citynav.ros.interfaces import parameters

ROOT = Path(__file__).parents[1]
PAGES = {page.stem: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
WALK_THROUGHS = ("first-agent", "recording-to-robot", "extending")
"""Their `citynav` commands are run. Those of the other pages are parsed."""
PACKAGES = "city|importers|perception|envs|agents|learning|evaluation|robot|ros"
BUDGETS = {
    "city generate": "--nodes 100",
    "train": "--steps 1 --set world.agents=2 --set learner.unroll_steps=2",
    "eval": "--episodes 1",
    "report": "--episodes 1 --no-animation",
    "check": "--spacing 20",
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


def command_lines(page):
    """Without comments, and without what the shell would do with their output."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    found = (re.match(r"(?:torchrun .*? )?citynav ([^#>&]*)", line) for line in lines)
    return [each[1].strip() for each in found if each]


def parse(command, words):
    if isinstance(command, click.Group):
        return parse(command.commands[words[0]], words[1:])
    return command.make_context(command.name, words).params


def commands_under(group):
    for command in group.commands.values():
        yield from commands_under(command) if isinstance(command, click.Group) else [command]


def save_modules(page, folder):
    """Those that the page tells its reader to save and import. Returns the other blocks."""
    scripts = []
    for block in blocks(page, "python"):
        if name := re.match(r"# (my_\w+\.py)\n", block):
            (folder / name[1]).write_text(block)
        else:
            scripts.append(block)
    return scripts


def run_python(page, folder):
    for block in save_modules(page, folder):
        names, short = {}, re.sub(r"steps=\d+_000", "steps=64", block)
        exec(re.sub(r'make\("citynav/Courier-v0"', r"\g<0>, max_episode_steps=50", short), names)
        results = {"scores", "losses"} if page in ("extending", "README") else {"reward", "rewards"}
        assert names.keys() & results


@pytest.fixture
def desk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("citynav.evaluation.episodes.EPISODE_STEPS", 50)
    return tmp_path


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "python") and p not in WALK_THROUGHS]
)
def test_python_examples_run(page, desk, town, night, default_run, request):
    if page == "README":  # which makes a city of its own
        request.getfixturevalue("brief_features")
    for name, folder in {"town": town.path, "night": night.path, "run": default_run}.items():
        (desk / name).symlink_to(folder)
    run_python(page, desk)


def record(page, folder):
    """Makes the recordings that the page makes, with a smaller camera."""
    lines = re.findall(r"^python \.\./(\S+ record .*)", PAGES[page].read_text(), re.MULTILINE)
    for script, *words in map(shlex.split, lines):
        names = runpy.run_path(str(ROOT / script))
        options = names["parser"]().parse_args([*words, "--size", "64", "48", "--step", "8"])
        names["record"](folder / options.out, options)


@pytest.mark.parametrize("page", WALK_THROUGHS)
def test_a_walk_through_runs(page, desk, command, monkeypatch, resnet_weights, brief_features):
    """Nodes are not started: a training runs in process, and a drive stops once it is planned."""
    pytest.importorskip("rclpy")
    monkeypatch.setattr("citynav.evaluation.report.findings.TRIPS", 8)
    planned = []
    monkeypatch.setattr(
        "citynav.ros.bringup.processes.hand_over", lambda nodes, _: planned.append(nodes)
    )
    monkeypatch.setattr("citynav.importers.assembly.visits.SPACING_M", 60)
    save_modules(page, desk)
    record(page, desk)
    for line in command_lines(page):
        if line.startswith("train"):
            line = re.sub(r" --minutes \S+", "", line) + " --in-process"
        line += "".join(f" {more}" for name, more in BUDGETS.items() if line.startswith(name))
        status, _, errors = command(line)
        assert status == 0, f"{line}: {errors}"
        assert not line.startswith(("drive", "robot")) or planned.pop()
    run_python(page, desk)


@pytest.mark.parametrize("page", [page for page in PAGES if command_lines(page)])
def test_commands_parse_and_name_real_settings(page, desk):
    (desk / "mine.yaml").write_text(blocks("training", "yaml")[0])
    (desk / "midtown.osm.pbf").touch()
    (desk / "stops.csv").touch()
    of_node = {name.lower(): kind for name, kind in vars(parameters).items()}
    for line in command_lines(page):
        given = parse(citynav, shlex.split(line))
        if line.startswith("train") and not given["resume"]:
            asked = merge(asked_layer(given["assignments"]), {"cities": given["cities"]})
            new_config(given["config"], asked)
        elif line.startswith(("drive", "robot")):
            for node, changes in assignments_layer(given["set"]).items():
                kind = "robotcourier" if (line[:5], node) == ("robot", "courier") else node
                fields = of_node[f"{kind.replace('_', '')}parameters"].model_fields
                assert changes.keys() <= fields.keys(), line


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
    files += [f"src/citynav/{name}" for name in re.findall(rf"`((?:{PACKAGES})/\S+\.py)`", text)]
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


def test_the_page_of_settings_is_what_their_definitions_give():
    generated = runpy.run_path(str(ROOT / "docs/write_settings.py"))["page"]()
    assert PAGES["settings"].read_text() == generated, "run `make docs`"


@pytest.mark.parametrize("script", sorted(ROOT.glob("benchmarks/*.py")), ids=lambda path: path.stem)
def test_a_benchmark_finds_its_imports_and_is_described(script):
    pytest.importorskip("rclpy")
    assert runpy.run_path(str(script))["__doc__"]
