import os
import subprocess
import sys
from inspect import signature

import networkx as nx
import numpy as np
import pytest
from PIL import Image

from citynav.city.build import generate_city
from citynav.city.geodesy import bearing_deg
from citynav.city.store import open_city
from citynav.city.town import generate_town
from citynav.cli.city import city as city_command
from citynav.errors import CitynavError
from citynav.importers.importing import import_city


@pytest.fixture
def street(tmp_path):
    folder = tmp_path / "street"
    folder.mkdir()
    (folder / "nodes.txt").write_text("".join(f"n{i},0,{48 + i / 1e4:.4f},7\n" for i in range(9)))
    (folder / "links.txt").write_text("".join(f"n{i},0,n{i + 1}\n" for i in range(8)))
    return folder


@pytest.mark.parametrize(("name", "make"), [("import", import_city), ("generate", generate_city)])
def test_every_option_is_an_argument_with_its_default(name, make):
    taken = signature(make).parameters
    context = city_command.commands[name].make_context(name, ["a", "b"][: 1 + (name == "import")])
    for option in context.command.params:
        names = {option.name, option.opts[0].lstrip("-").replace("-", "_")}
        if option.nargs == -1:
            names = {option.metavar.removesuffix("...").lower()}
        assert names <= taken.keys()
        if not option.required and not option.name.startswith("view"):
            assert taken[option.name].default == context.params[option.name]
    assert all(f"{argument}:" in make.__doc__ for argument in taken)


def test_the_function_makes_the_commands_city(street, command, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert command("city import street told --center 48,7 --depth 2 --day 2 --view-size 98")[0] == 0
    center, depth = np.array([48, 7]), np.int64(2)
    city = import_city("~/street", "~/made", center=center, depth=depth, day=2, view_size=98)
    assert city.fingerprint == open_city(tmp_path / "told").fingerprint
    assert os.fspath(city) == str(tmp_path / "made") == str(open_city(city).path)
    assert repr(city) == f"<City '{city.path}': 3 nodes, rendered panoramas of 608x114, day 2>"


def test_a_script_needs_no_main_guard(street, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "from citynav.importers.importing import import_city\n"
        "print(len(import_city('street', 'made', bbox=[47, 6, 48.00015, 8]).graph))\n"
    )
    assert subprocess.check_output([sys.executable, script], cwd=tmp_path, timeout=300) == b"2\n"


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "source": [None, 3, b"street", "a\0b"],
        "center": ["48,7", (48,), (91, 0), (0, np.nan), ("48", "7"), 48, {48, 7}, np.eye(2)],
        "bbox": [(1, 2, 3), (0, 0, 1, 181), (2, 0, 1, 1), np.array(1.0)],
        "depth": [-1, 1.5, "3", True],
        "max_nodes": [0, np.inf],
        "region": ["rome", ["nyu"], ""],
        "buildings": ["nowhere.osm", ".", 1],
        "spacing": [-1, 101, np.nan, "10", None],
        "footpaths": ["no", None],
        "heading": ["north", 90],
        "heading_offset": [np.inf, 10**400],
        "topic": [3, ["/fix", None], b"/fix"],
        "day": [-1, 0.5],
        "view_size_px": [31, 225, 84.5],
        "view_size": [0],
        "view_field_deg": [19, 121, np.nan],
        "view_field": ["wide"],
    }.items(),
)
def test_a_wrong_value_is_named_before_the_source_is_looked_for(tmp_path, name, values):
    for value in values:
        with pytest.raises(CitynavError, match=rf"^(--)?{name} [^\n]+\Z"):
            import_city(**{"source": tmp_path / "nowhere", "out": tmp_path / "out", name: value})
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "wrong",
    [
        {"nodes": 99},
        {"nodes": 100_001},
        {"seed": -1},
        {"seed": 2**63},
        {"day": None},
        {"view_size_px": 98, "view_size": 98},
    ],
)
def test_no_town_is_generated_from_a_wrong_value(tmp_path, wrong):
    with pytest.raises(CitynavError, match=f"^{next(iter(wrong))} "):
        generate_city(tmp_path / "out", **wrong)
    assert not any(tmp_path.iterdir())


def test_a_city_for_a_large_wide_view(street, command, tmp_path):
    assert command("city import street wide --max-nodes 2 --view-size 224 --view-field 90")[0] == 0
    printed = command("city info wide --field 90 --json")[1]
    assert '"panorama_px": [896, 224], "sharpest_view_px": 224, "widest_field_deg": 90.0' in printed
    look = "--node n4 --bearing 0 --size 223 --field 90 --out view.png"
    assert command(f"city view wide {look}")[0] == 0
    assert Image.open(tmp_path / "view.png").size == (223, 223)
    import_city(street, tmp_path / "plain", max_nodes=2)
    status, _, errors = command(f"city view plain {look}")
    assert status and "plain has panoramas 67.5 degrees high" in errors


@pytest.mark.parametrize(("nodes", "seed"), [(100, 0), (100, 1), (333, 2), (2000, 3)])
def test_has_the_nodes_asked_for_in_one_piece(nodes, seed):
    graph, _ = generate_town(nodes, seed)
    assert len(graph) == len(set(graph.ids)) == nodes
    assert nx.is_connected(graph.to_networkx())


def test_is_irregular_with_a_river_and_few_bridges():
    graph, river = generate_town(2000, seed=0)
    a, b = graph.edges.T
    folded_deg = bearing_deg(graph.xy_m[b] - graph.xy_m[a]) % 90
    assert np.histogram(folded_deg, 6, (0, 90))[0].max() < 0.3 * len(a)
    assert (graph.degree == 1).sum() > 10
    assert len(nx.cycle_basis(graph.to_networkx())) > 10
    north_bank = graph.xy_m[:, 1] > np.interp(graph.xy_m[:, 0], river[:, 0], river[:, 1])
    assert 0.2 < north_bank.mean() < 0.8
    assert 1 <= (north_bank[a] != north_bank[b]).sum() <= 4


def test_the_seed_decides_the_town():
    first, again, other = (generate_town(150, seed)[0].xy_m for seed in (5, 5, 6))
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)
