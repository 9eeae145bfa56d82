import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from citynav.errors import CitynavError
from citynav.learning.config import RunConfig, assignments_layer, config_layer, merge
from citynav.learning.preparation import prepare_run
from citynav.learning.run import open_run
from citynav.settings import validate


@pytest.fixture
def prepare(town, tmp_path):
    def prepare(config=None, assignments=(), **options):
        options = {"cities": [str(town.path)]} | options
        return prepare_run(tmp_path / "run", config, assignments, **options).config

    return prepare


def test_the_paper_preset_is_the_papers_and_adds_nothing(prepare):
    config = prepare("paper")
    learner = config.learner
    assert (config.survey, config.teacher, config.network.normalise) == (None, None, False)
    assert (config.world.agents, learner.unroll_steps, config.world.episode_steps) == (
        256,
        50,
        1000,
    )
    assert (learner.optimiser, learner.learning_rate, learner.anneal_steps) == (
        "rmsprop",
        1e-3,
        2e9,
    )
    assert (learner.policy_cost, learner.value_cost, learner.heading_cost) == (1, 0.5, 1)
    assert (learner.entropy_cost, learner.discount, config.network.dropout) == (0.004, 0.99, 0.5)


@pytest.mark.parametrize("preset", ["unguided", "gridworld"])
def test_the_plain_presets_have_no_guidance(prepare, preset):
    config = prepare(preset, **({"cities": ()} if preset == "gridworld" else {}))
    assert (config.survey, config.teacher, config.learner.policy_cost) == (None, None, 1)


def test_the_settings_of_guided_do_not_change_the_method(prepare, caplog):
    config = prepare(None, ["survey.batch_views=32", "network.encoder=paper"])
    assert (config.method, config.survey) == ("impala", None)
    assert "under survey are not used" in caplog.text


def test_a_run_keeps_its_landmarks_and_not_their_file(town, prepare, tmp_path):
    path = tmp_path / "marks.csv"
    path.write_text("".join(f"{lat},{lng}\n" for lat, lng in town.landmarks[:3]))
    prepare(None, [f"task.landmarks={path}"])
    path.unlink()
    assert open_run(tmp_path / "run").config.task.landmarks == tuple(map(tuple, town.landmarks[:3]))


def test_options_beat_assignments_beat_files_beat_presets(prepare, tmp_path):
    path = tmp_path / "mine.yaml"
    text = "\ufeffpreset: paper\r\nseed: 1\r\nlearner: {discount: 0.5, learning_rate: 1e-4}\r\n"
    path.write_bytes(text.encode())
    config = prepare(str(path), ["learner.discount=0.6", "seed=2"], seed=3, minutes=1)
    assert (config.seed, config.minutes, config.steps) == (3, 1, None)
    learner = config.learner
    assert (learner.discount, learner.learning_rate, learner.unroll_steps) == (0.6, 1e-4, 50)
    assert open_run(tmp_path / "run").config == config


def test_a_runs_config_serves_as_another_runs(prepare, tmp_path):
    config = prepare(None, ["shaping=null"], steps=7)
    assert prepare_run(tmp_path / "again", str(tmp_path / "run" / "config.yaml")).config == config


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"config": "papr"},
            "no such file or preset;"
            " the presets are default, gridworld, guided, mapped, paper, robot, unguided",
        ),
        (
            {"assignments": ["learner.discont=1"]},
            "discont is not a setting; the nearest is learner.discount$",
        ),
        ({"assignments": ["roaming={}"]}, "roaming is not a setting$"),
        ({"assignments": ["agents=4"]}, "the nearest is world.agents$"),
        (
            {"config": "guided", "assignments": ["survey.Learning-Rate=1"]},
            "the nearest is survey.learning_rate$",
        ),
        ({"config": "guided", "assignments": ["network.encoder=paper"]}, "guided needs network"),
        ({"config": "guided", "assignments": ["teacher=null"]}, "guided needs its teacher"),
        ({"config": "mapped", "assignments": ["survey={}"]}, "belong to the method guided"),
        ({"assignments": ["network.route_table=true"]}, "none is trained any more"),
        ({"assignments": ["lerner.discount=1"]}, "the nearest is learner$"),
        ({"assignments": ["world.agents=0"]}, "world.agents is 0"),
        ({"assignments": ["world.agents"]}, "expected KEY=VALUE"),
        ({"assignments": ["seed=[1"]}, "not valid YAML"),
        ({"assignments": ["learner.unroll_steps=999"]}, "more than the 65,536 allowed"),
        ({"assignments": ["task.goal_radius_m=9000"]}, "too small"),
        ({"minutes": float("nan")}, "minutes is nan"),
        ({"minutes": 1, "steps": 1}, "either --minutes or --steps"),
        ({"cities": ()}, "give a --city"),
        ({"cities": ["a"] * 17}, "up to 16"),
        ({"config": "gridworld"}, "gridworld takes no cities"),
        (
            {"config": "gridworld", "cities": (), "assignments": ["gridworld.width=4"]},
            r"obstacle \[5, 4\] is off",
        ),
        (
            {
                "config": "gridworld",
                "cities": (),
                "assignments": ["gridworld.relative_state_width=99"],
            },
            "too large",
        ),
        ({"cities": ["a", "b"], "assignments": ["network.architecture=goalnav"]}, "one --city"),
        ({"assignments": ["task.landmarks=nowhere.csv"]}, "nowhere.csv: no such file"),
        ({"assignments": ["task.landmark_density=0.01"]}, "a goal code needs 2"),
        ({"assignments": ["task.goals=held_out"]}, "trains on task.goals=training"),
        ({"transfer_from": "nowhere"}, "nowhere is not a run"),
        ({"cities": ["nowhere"]}, "nowhere is not a city"),
    ],
)
def test_bad_settings_are_named_and_write_nothing(prepare, tmp_path, arguments, message):
    with pytest.raises(CitynavError, match=message):
        prepare(**arguments)
    assert not (tmp_path / "run").exists()


@given(
    st.lists(st.from_regex("[a-z_]+", fullmatch=True), min_size=1, max_size=3),
    st.integers() | st.booleans() | st.none() | st.lists(st.integers()),
)
def test_an_assignment_lands_under_its_dotted_key(path, value):
    layer = assignments_layer([f"{'.'.join(path)}={json.dumps(value)}"])
    for part in path:
        [(key, layer)] = layer.items()
        assert key == part
    assert layer == value


@given(
    st.sampled_from([*RunConfig.model_fields, "task.landmarks", "world.agents"]) | st.text(),
    st.text()
    | st.sampled_from(["2026-13-45", "{1: 2}", "[[1]]", ".inf", "*a", "!!int x", "9" * 5000]),
)
def test_any_assignment_is_taken_or_refused(key, text):
    try:
        layer = merge(
            config_layer("default") | {"cities": ["a"]}, assignments_layer([f"{key}={text}"])
        )
        assert validate(RunConfig, layer).batch_steps > 0
    except CitynavError as error:
        assert str(error)


@pytest.mark.parametrize("text", ["2026-13-45", "!!int x", "[" * 2000])
def test_yaml_that_cannot_be_built_is_named(text):
    with pytest.raises(CitynavError, match="not valid YAML"):
        assignments_layer([f"seed={text}"])


def test_groups_of_actors_count_towards_the_limits(prepare, town):
    with pytest.raises(CitynavError, match="is 102,400, more than the 65,536"):
        prepare("paper", ["actor_groups=8"])
    with pytest.raises(CitynavError, match="actor_groups times the cities"):
        prepare("unguided", ["actor_groups=5"], cities=[str(town.path)] * 2)
