import pytest

from citynav.errors import CitynavError
from citynav.learning.preparation import prepare_run
from citynav.learning.run import open_run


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
    config = prepare(None, ["teacher=null"], steps=7)
    assert prepare_run(tmp_path / "again", str(tmp_path / "run" / "config.yaml")).config == config


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"config": "papr"},
            "no such file or preset; the presets are default, gridworld, paper, robot, unguided",
        ),
        ({"assignments": ["learner.discont=1"]}, "learner.discont is not a setting"),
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
