import os

import pytest
import yaml

import citynav
from citynav.bounded_yaml import parse_yaml
from citynav.errors import CitynavError
from citynav.learning.config import RunConfig, assignments_layer, config_layer
from citynav.learning.run import open_run, write_config
from citynav.ros.interfaces.base_parameters import from_parameter, to_parameter
from citynav.settings import validate


def chained(first, step, levels):
    later = (f"a{n + 1}: &a{n + 1} {step.replace('*', f'*a{n}')}" for n in range(levels))
    return "\n".join([f"a0: &a0 {first}", *later])


HOSTILE = {
    "aliases": (chained("[x]", "[*, *, *, *, *, *, *, *, *]", 20), "100,000 values"),
    "merges": (chained("{a: 1}", "{<<: [*, *, *, *, *, *]}", 14), "100,000 values"),
    "long copies": (chained("x" * 50_000, "[*, *, *, *, *]", 2), "1 MB allowed, with each alias"),
    "recursive": ("a: &a {b: [*a]}", "alias inside its own anchor"),
    "deep": ("[" * 33 + "]" * 33, "32 levels"),
    "deep by aliases": (chained("[x]", "[*]", 31), "32 levels"),
    "large": ("#" * 1_000_001, "larger than the 1 MB"),
    "base 60": ("seed: 1" + ":1" * 400_000, "line 1: a whole number has more than the 100 char"),
    "vast": ("".join(f"{n * (2**61 - 1)}: a\n" for n in range(200)), "past 64 bits"),
    "tag": ("a: !!python/name:os.getcwd", "not valid YAML: line 1"),
    "directives": ("".join(f"%TAG !{n}! a\n" for n in range(101)) + "--- a", "100 %TAG"),
    "constructor": ("a: !!timestamp x", "not valid YAML"),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_every_way_in_refuses_it_in_a_short_line(tmp_path, name):
    text, cause = HOSTILE[name]
    (tmp_path / "config.yaml").write_text(text)
    for read in (
        lambda: open_run(tmp_path),
        lambda: config_layer(str(tmp_path / "config.yaml")),
        lambda: assignments_layer([f"seed={text}"]),
        lambda: from_parameter("view", text, None),
    ):
        with pytest.raises(CitynavError, match=cause) as caught:
            read()
        assert len(str(caught.value)) < 300 and "\n" not in str(caught.value)


def test_what_is_just_within_the_limits_is_read():
    assert str(parse_yaml("[" * 32 + "]" * 32, "a")) == "[" * 32 + "]" * 32
    assert len(parse_yaml(f"[{'a,' * 99_999}]", "a")) == 99_999
    with pytest.raises(CitynavError, match="100,000 values"):
        parse_yaml(f"[{'a,' * 100_000}]", "a")


def test_anchors_and_merges_work():
    text = "a: &a {x: 1, y: &two 2}\nb: {<<: *a, x: *two}\nc: [*a, mine:Class]"
    first = {"x": 1, "y": 2}
    assert parse_yaml(text, "a") == {"a": first, "b": {"x": 2, "y": 2}, "c": [first, "mine:Class"]}
    assert parse_yaml("[007, null]", "a", as_text=True) == ["007", "null"]


CITIES = {
    "cities": [f"/{'c' * 1000}{n}" for n in range(16)],
    "visits": [f"/{'v' * 1000}{n}" for n in range(16)],
    "task": {"landmarks": [[n / 4099, -n / 4099] for n in range(2048)]},
}
OBSTACLES = [{"x": n % 256, "y": 1 + n // 256} for n in range(1024)]
BOARD = {"gridworld": {"width": 256, "height": 256, "obstacles": OBSTACLES}}


@pytest.mark.parametrize("values", [CITIES, BOARD])
def test_the_largest_settings_come_back(tmp_path, values):
    write_config(tmp_path, config := validate(RunConfig, values | {"steps": 1}))
    assert open_run(tmp_path).config == config
    assert from_parameter("a", to_parameter(config), None)["steps"] == 1


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"seed": ["x" * 100] * 1000}, r"seed is \['xxx.*valid integer"),
        ({"x\n" * 10_000: 1}, "is not a setting"),
        ({"task": {"landmarks": os.devnull}}, "stored ones must be a list"),
    ],
)
def test_a_bad_stored_setting_is_named_briefly(tmp_path, values, cause):
    (tmp_path / "config.yaml").write_text(
        yaml.safe_dump(values | {"format_version": 1, "steps": 1})
    )
    with pytest.raises(CitynavError, match=cause) as caught:
        open_run(tmp_path)
    assert len(str(caught.value)) < 300 and "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("file", "cause"), [(os.devnull, "is not a file"), ("~no such user/a.csv", "no such file")]
)
def test_a_file_of_landmarks_that_is_none_is_named(file, cause):
    with pytest.raises(CitynavError, match=cause):
        validate(RunConfig, {"cities": ["town"], "steps": 1, "task": {"landmarks": file}})


def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "a.yaml")
    with pytest.raises(CitynavError, match="is not a file"):
        config_layer(str(tmp_path / "a.yaml"))


def test_any_message_is_one_short_line_that_keeps_both_ends():
    message = str(CitynavError(f"a.csv: \x1b[2J\n{'x' * 10_000} is wrong"))
    assert message.startswith(r"a.csv: \x1b[2J\nxx") and message.endswith("x is wrong")
    assert len(message) <= 1000


def test_a_run_with_endless_episodes_opens_and_is_not_scored(tmp_path):
    settings = {"world.episode_steps": 10**9, "world.agents": 2}
    run = citynav.train(tmp_path, config="gridworld", steps=1, settings=settings)
    with pytest.raises(CitynavError, match="at most 100,000"):
        citynav.evaluate(run)
