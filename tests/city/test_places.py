import pytest

from citynav.city.places import (
    MAX_PLACES,
    NamedPlace,
    add_places,
    checked_name,
    find_place,
    read_places,
)
from citynav.errors import CitynavError

DOOR, GATE = NamedPlace(46.0, 7.0, 90.0), NamedPlace(46.1, 7.1)


def test_a_name_is_found_in_any_case_spacing_and_composition(tmp_path):
    add_places(tmp_path, {"Café Straße": DOOR, "gate": GATE})
    assert find_place(tmp_path, " CAFE\u0301  STRASSE ") == DOOR
    assert find_place(tmp_path, "Gate") == GATE


def test_a_name_that_is_taken_moves(tmp_path):
    add_places(tmp_path, {"door": DOOR, "gate": GATE})
    add_places(tmp_path, {"Door": GATE})
    assert read_places(tmp_path) == {"Door": GATE, "gate": GATE}


def test_an_unknown_name_is_answered_with_the_known_ones(tmp_path):
    with pytest.raises(CitynavError, match="no place is named 'shed': none has a name"):
        find_place(tmp_path, "shed")
    add_places(tmp_path, {"door": DOOR, "gate": GATE})
    with pytest.raises(CitynavError, match="the names are door, gate"):
        find_place(tmp_path, "shed")


@pytest.mark.parametrize("name", ["", " \n", "x" * 65, "a\x1b[2J", "\ud800", "48.5, -7.7"])
def test_a_bad_name_is_refused(name):
    with pytest.raises(CitynavError, match="cannot name a place") as error:
        checked_name(name)
    assert str(error.value).isprintable()


@pytest.mark.parametrize("name", ["12", "12, High Street", "東京", "x" * 64])
def test_an_unusual_name_is_kept(name):
    assert checked_name(name) == name


def test_one_place_too_many_changes_nothing(tmp_path):
    add_places(tmp_path, {f"door {number}": DOOR for number in range(MAX_PLACES)})
    with pytest.raises(CitynavError, match="1,000 named places"):
        add_places(tmp_path, {"gate": GATE})
    assert len(read_places(tmp_path)) == MAX_PLACES


def test_a_name_that_was_typed_into_the_file_is_found(tmp_path):
    (tmp_path / "places.json").write_text('{"cafe\\u0301  door ": [46.1, 7.1]}')
    assert find_place(tmp_path, "café door") == GATE


@pytest.mark.parametrize(
    "text",
    [
        "",
        '{"door": [46, 7',
        "[]",
        '{"door": [46]}',
        '{"door": "here"}',
        '{"door": [96, 7]}',
        '{"door": [46, 7, NaN]}',
        '{"\\u001b": [46, 7]}',
    ],
)
def test_a_damaged_file_is_named_in_one_line_and_left_alone(tmp_path, text):
    (file := tmp_path / "places.json").write_text(text)
    for use in (lambda: find_place(tmp_path, "door"), lambda: add_places(tmp_path, {"a": GATE})):
        with pytest.raises(CitynavError, match=r"places\.json is damaged") as error:
            use()
        assert str(error.value).isprintable() and "pydantic" not in str(error.value)
    assert file.read_text() == text


def test_info_checks_the_file(make_city, command):
    city = make_city([(0, 0), (10, 0)])
    (city.path / "places.json").write_text("{")
    status, _, errors = command(f"city info {city.path}")
    assert status == 1 and "places.json is damaged" in errors
