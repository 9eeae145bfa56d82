import pytest

from citynav.city.places import read_landmarks
from citynav.city.tables import Column, read_table
from citynav.errors import CitynavError

PLACES = [(51.5012, -0.1204), (51.5033, -0.1187)]
BARE = "51.5012,-0.1204\n51.5033,-0.1187\n"
NAMED = "name,lat,lng\nBus Yard,51.5012,-0.1204\nEast Door,51.5033,-0.1187\n"


@pytest.fixture
def read(tmp_path):
    def places(text):
        (tmp_path / "stops.csv").write_text(text)
        return read_landmarks(tmp_path / "stops.csv")

    return places


@pytest.mark.parametrize("table", [BARE, NAMED])
@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize(
    "above",
    [
        "# Monday round\n# by the river\n",
        "# a;b;c\n// d|e|f\n% g\th\ti\n; j, k\n",
        "# the lat and lng of each stop\n# 51.4000,-0.1000\n",
        'Round 3 of 12\nExported, 2024\n"Draft, not checked\n',
        pytest.param("One of many titles\n" * 1300, id="many"),
    ],
)
def test_anything_may_stand_above_a_table(read, caplog, above, separator, table):
    assert read(above + table.replace(",", separator)) == PLACES
    assert "skipped as a title" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        BARE.replace("\n", '\n  # then, "left\n'),
        NAMED.replace("\n", '\n"# then, left",,\n'),
        NAMED.replace("Bus Yard", "#1 Yard").replace("East Door", '"#East"'),
        "Origin,51.4000,-0.1000\n" + NAMED,
        "# lng lat\n-0.1204 51.5012\n-0.1187 51.5033\n",
        "# Columns: lng, lat\n-0.1204 51.5012\n-0.1187 51.5033\n",
        "# lng,lat\nlat,lng\n" + BARE,
        "Longitude (°),Latitude (°)\n-0.1204,51.5012\n-0.1187,51.5033\n",
        'lat,lng,note\n51.5012,-0.1204,"two\n# lines"\n51.5033,-0.1187\n',
        "lat,lng,alt\n51.5012,-0.1204,\n51.5033,-0.1187,9\n",
    ],
)
def test_comments_are_told_from_rows_and_headers(read, text):
    assert read(text) == PLACES


def test_a_row_that_is_commented_out_is_skipped_and_named(read, caplog):
    assert read(NAMED + "#Old Pier,51.6,-0.2\n") == PLACES
    assert "line 4: skipped as a comment" in caplog.text


@pytest.mark.parametrize("separator", ",;\t")
def test_titles_that_look_like_rows_do_not_choose_the_separator(read, separator):
    assert read("3 12\n" * 5 + NAMED.replace(",", separator)) == PLACES


def test_degrees_minutes_and_seconds(read):
    assert read("""lat;lng\n51° 30' 36" N;0,25 W\n10 deg 15' S;7°\n""") == [
        (51.51, -0.25),
        (-10.25, 7),
    ]


def test_a_mark_that_may_separate_thousands_is_refused(tmp_path):
    def sizes(text):
        (path := tmp_path / "a.txt").write_text(text)
        return [row[1] for _, row in read_table(path, [Column(("id",)), Column(("size",), 1e5)])]

    for text in ('a,"1,200"\nb,990.5\n', 'a,"1,200"\nb,990\n', "a;1,200\nb;990.5\n"):
        with pytest.raises(CitynavError, match="line 1: size is 1,200, which may have decimals"):
            sizes(text)
    assert sizes('a,"1,200"\nb,"0,500"\n') == [1.2, 0.5]
    with pytest.raises(CitynavError, match=r"line 2: size is 1\.200"):
        sizes("a;990,5\nb;1.200\n")
    assert sizes("a,1.200\nb,3\n") == sizes("a;1,200\nb;3\n") == [1.2, 3]


def test_ids_that_begin_with_a_mark_need_quotes(tmp_path):
    (path := tmp_path / "a.txt").write_text("#a,1\n#b,2\n")
    columns = [Column(("id",)), Column(("size",), 9)]
    with pytest.raises(CitynavError, match="every line is a comment"):
        list(read_table(path, columns))
    path.write_text('"#a",1\n"#b",2\n')
    assert list(read_table(path, columns)) == [(1, ["#a", 1]), (2, ["#b", 2])]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,lat\nBus Yard,51.5012\n", "line 1: the header has no column lng"),
        ("# a b\nlat,alt\n51.5012,12\n", "line 2: the header has no column lng"),
        ("id,lng\n1,-0.1204\n", "no column lat"),
        ("# lng,height\n-0.1204,12\n", "no column lat"),
        ("name;lat;alt\nBus Yard;51,5012;12\n", "no column lng"),
        ("lat\n51.5012\n", "no column lng"),
        (
            "x,y\n-0.1204,51.5012\n",
            r"line 1: .* a header must name lat \(or latitude, .* lng \(or lon",
        ),
        ("51.5012\n" + BARE, "line 1: 1 values where lat, lng"),
        ("lat,lng,floor\n51.5,-0.12,3\n-0.11,4\n", "line 3: 2 values where other rows have 3"),
        ("Länge;Breite\n-0,1204;51,5012\n", "a header must name lat"),
        ("lat (rad),lng (rad)\n0.9,0.1\n", "a header must name lat"),
        ("lat,lon,long\n1,2,3\n", "lon and long could each be lng, which is known as lng, lon,"),
        (BARE + "lat,lng\n1,2\n", "line 3: the header is below some rows"),
        ('lat,lng,note\n1,2,"open\n3,4,\n', "line 2: a quotation mark is not closed"),
        (BARE + "#N/A,-0.2\n", "line 3: lat is '#N/A'"),
        ("lat,lng\n7 E,51 N\n", "lat is '7 E'"),
        (NAMED + "Pier,,-0.2\n", "line 4: lat is ''"),
        (NAMED + "Pier,51.6,\n", "line 4: lng is ''"),
    ],
)
def test_a_missing_column_is_named_and_shifts_no_other(read, text, message):
    with pytest.raises(CitynavError, match=message):
        read(text)
