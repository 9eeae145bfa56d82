"""Generated routes, their directions, and instruction files."""

import os
import re
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from citynav.city.geodesy import direction
from citynav.city.graph import street_names
from citynav.city.tables import MAX_TABLE_BYTES
from citynav.envs.streetlearn.routes import (
    Paths,
    describe,
    generate_routes,
    read_routes,
    write_routes,
)
from citynav.errors import CitynavError

STREET = [(10 * i, 0) for i in range(6)]
ROWS = [
    "0\t0\t0.0\t0.0\t90.0\t20.0\tp0\tHead east, past the bank",
    "0\t1\t0.0\t0.0\t-90\t30.0\tp2\tGo on",
    "0\t2\t0.0\t0.0\t90.0\t50.0\tp5\tStop",
]
CLEAN = "\n".join(ROWS) + "\n"


def texts(graph, nodes, most=5):
    return [waypoint.text for waypoint in describe(Paths(graph), nodes, most)[:-1]]


@pytest.mark.parametrize(
    ("bearing_deg", "verb"),
    [(90, "Turn right"), (-90, "Turn left"), (40, "Bear right"), (-150, "Turn sharp left")],
)
def test_a_turn_is_named_by_its_side_and_angle(make_graph, bearing_deg, verb):
    xy_m = [(0, -30), (0, 0), (0, 30), 40 * direction(bearing_deg)]
    graph = make_graph(xy_m, [(0, 1), (1, 2), (1, 3)])
    end = "m to your destination."
    assert texts(graph, [0, 1, 3]) == ["Head north and go 30 m.", f"{verb} and go 40 {end}"]
    assert texts(graph, [0, 1, 2]) == [f"Head north and go 60 {end}"]
    assert texts(graph, [0, 1, 3], most=1) == [f"Head north and go 30 {end}"]


def test_a_fork_says_which_side_to_keep(make_graph):
    graph = make_graph([(0, -30), (0, 0), (-5, 30), (5, 30)], [(0, 1), (1, 2), (1, 3)])
    assert texts(graph, [0, 1, 2])[1].startswith("Keep left")
    assert texts(graph, [0, 1, 3])[1].startswith("Keep right")


def test_streets_are_named(make_graph):
    graph = make_graph([(0, 0), (30, 0), (60, 0), (60, 30), (90, 30), (90, 60)])
    named = replace(graph, street_name=street_names(["Elm", "Oak", "Oak", "Rue Émile", ""]))
    assert [text.split(" and go")[0] for text in texts(named, list(range(6)))] == [
        "Head east on Elm",
        "Continue onto Oak",
        "Turn left to stay on Oak",
        "Turn right onto Rue Émile",
        "Turn left",
    ]


def test_every_generated_turn_agrees_with_the_map(town):
    paths, xy_m, turns = Paths(town.graph), town.graph.xy_m, 0
    for route in generate_routes(town, 60, 0, 5):
        assert 2 <= len(route) <= 6
        assert route[-1].length_m == pytest.approx(sum(w.length_m for w in route[:-1]), abs=0.5)
        for here, there in pairwise(route):
            assert paths.towards(there.node)[0][here.node] == pytest.approx(here.length_m, abs=0.1)
        for before, here, after in zip(route, route[1:], route[2:], strict=False):
            if side := re.match(r"(?:Turn|Bear)(?: sharp)? (left|right)", here.text):
                came, goes = (paths.towards(end.node)[1][here.node] for end in (before, after))
                (x, y), (u, v) = xy_m[here.node] - xy_m[came], xy_m[goes] - xy_m[here.node]
                assert side[1] == ("left" if x * v - y * u > 0 else "right")
                turns += 1
    assert turns > 30


def test_the_command_writes_what_the_games_generate(town, command, tmp_path):
    line = f"city routes {town.path} --out routes.tsv --count 20 --seed 7"
    assert command(line)[:2] == (0, "routes.tsv: 20 routes\n")
    routes = read_routes(tmp_path / "routes.tsv", town)
    assert routes == generate_routes(town, 30, 7, 5)[:20] != generate_routes(town, 20, 8, 5)
    status, _, errors = command(line)
    assert status == 1 and "routes.tsv already exists" in errors


def test_odd_names_and_ids_break_no_row(make_city, tmp_path):
    city = make_city(STREET)
    ids, names = np.array([f"=p{i}" for i in range(6)]), street_names(['=A\t"B\r\nC|D\u2028'] * 5)
    city = replace(city, graph=replace(city.graph, ids=ids, street_name=names))
    routes = generate_routes(city, 5, 0, 5)
    write_routes(tmp_path / "routes.tsv", city, routes)
    rows = [line.split("\t") for line in (tmp_path / "routes.tsv").read_text().splitlines()]
    assert {len(row) for row in rows} == {8} and ' on =A "B C/D and go' in rows[0][7]
    assert not any(cell.startswith("=") for row in rows for cell in row)
    assert read_routes(tmp_path / "routes.tsv", city) == routes


@pytest.mark.parametrize("links", [[], [(0, 1)]])
def test_a_city_with_no_room_for_a_route_is_refused(make_city, links):
    with pytest.raises(CitynavError, match="too small for routes"):
        generate_routes(make_city(STREET[:2], links), 1, 0, 5)


def test_files_as_people_save_them_read_alike(make_city, tmp_path):
    city, path = make_city(STREET), tmp_path / "routes.tsv"
    quoted = "".join('"' + row.replace("\t", '","') + '"\n' for row in ROWS)
    header = "route\twaypoint\tlat\tlng\theading_deg\tlength\tpano_id\ttext\n"
    expected = (0, 90, 20, "Head east, past the bank"), (2, 270, 30, "Go on"), (5, 90, 50, "Stop")
    for text in (
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n\r\n"),
        "My routes\n" + header + CLEAN.rstrip(),
        quoted,
        CLEAN.replace("\t", ";").replace(".", ","),
    ):
        path.write_bytes(text.encode())
        assert read_routes(path, city) == [expected], text
    for text in ('"Elm" is ahead', '"Go on'):
        path.write_text(CLEAN.replace("Go on", text).replace("Stop", "Stop|wait"))
        assert [each.text for each in read_routes(path, city)[0][1:]] == [text, "Stop/wait"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("p2", "zz"), "line 2: .* has no pano 'zz'"),
        (CLEAN.replace("-90", "west"), "line 2: heading is 'west'"),
        (CLEAN.replace("30.0", "-3"), "line 2: length is -3"),
        (CLEAN.replace("0\t1\t", "0\t1.5\t"), "line 2: .* must be whole"),
        (CLEAN.replace("\tGo on", ""), "line 2: 7 values"),
        (CLEAN.replace("\t", ","), "line 1: 9 values"),
        (CLEAN.replace("0\t2\t", "1\t2\t"), "line 3: route 1 has one row"),
        ("\n".join(ROWS[::-1]), "line 2: waypoint 1 of route 0 follows waypoint 2"),
        (CLEAN, "line 3: no street"),
        ("", "has no rows"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(make_city, tmp_path, text, cause):
    links = [(0, 1), (1, 2), (4, 5)] if text == CLEAN else None
    (tmp_path / "routes.tsv").write_text(text)
    with pytest.raises(CitynavError, match=f"routes.tsv.* {cause}"):
        read_routes(tmp_path / "routes.tsv", make_city(STREET, links))


def test_a_huge_file_is_refused_unread(town, tmp_path):
    (path := tmp_path / "routes.tsv").touch()
    os.truncate(path, MAX_TABLE_BYTES + 1)
    with pytest.raises(CitynavError, match="larger than the 256 MB allowed"):
        read_routes(path, town)
