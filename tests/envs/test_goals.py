import numpy as np
import pytest
from scipy.spatial.distance import cdist

from citynav.envs.goals import CodeSettings, goal_code, held_out_nodes, landmarks_xy_m, start_nodes
from citynav.envs.simulation import Simulation
from citynav.envs.tasks import TaskSettings
from citynav.envs.world import WorldSettings
from citynav.errors import CitynavError
from citynav.learning.imitation import GoalRelabelling


@pytest.fixture
def lattice(make_city):
    """4.4 km square: four coarse squares each way."""
    xy_m = [(30 + 139 * x, 30 + 139 * y) for y in range(32) for x in range(32)]
    return make_city(xy_m)


def test_scalar_binned_and_empty_codes(make_city):
    city = make_city([(0, 0), (150, 120), (350, 240)])

    def codes(kind):
        return goal_code(city, CodeSettings(goal_code=kind)).of(np.arange(3))

    np.testing.assert_allclose(codes("scalars"), [[0, 0], [0.5, 3 / 7], [1, 1]], atol=1e-6)
    assert codes("binned").tolist() == [
        [1, 0, 0, 1, 0, 0, 0],
        [0, 1, 0, 0, 1, 0, 0],
        [0, 0, 1, 0, 0, 0, 1],
    ]
    assert not codes("none").any()


def test_density_thins_and_thickens_evenly(lattice):
    gaps_m = []
    for density in (0.125, 0.5, 1, 2):
        xy_m = landmarks_xy_m(lattice, CodeSettings(landmark_density=density))
        assert len(xy_m) == round(density * len(lattice.landmarks))
        gaps_m.append(cdist(lattice.graph.xy_m, xy_m).min(axis=1).mean())
    assert gaps_m == sorted(gaps_m, reverse=True)


@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2.25\n3,4\n",
        "\ufeffName;Longitude;LATITUDE\r\nPier 1;-2,25;1,5\r\n\r\nArch;4;3\r\n",
        "My landmarks\nlat\tlng\n1.5\t-2.25\n3\t4",
        "1.5 -2.25\n3 4\n",
        "My landmarks\n1.5, -2.25\n3, 4\n",
        "Landmarks, NYC\nSaved,2024\nlat,lng\n1.5,-2.25\n3,4\n",
    ],
)
def test_landmarks_as_people_save_them(tmp_path, text):
    (tmp_path / "marks.csv").write_bytes(text.encode())
    assert CodeSettings(landmarks=str(tmp_path / "marks.csv")).landmarks == ((1.5, -2.25), (3, 4))


def test_landmarks_on_another_continent_are_refused(town):
    with pytest.raises(CitynavError, match="latitude comes before longitude"):
        goal_code(town, CodeSettings(landmarks=(town.landmarks + 20).tolist()))


@pytest.mark.parametrize(("grid", "side"), [("fine", 2), ("medium", 4), ("coarse", 8)])
def test_a_quarter_of_the_squares_is_held_out(lattice, grid, side):
    held = held_out_nodes(lattice.graph, grid).reshape(32, 32)
    in_square = np.arange(32) // side % 2 == 0
    np.testing.assert_array_equal(held, np.outer(in_square, in_square))


@pytest.mark.parametrize(
    ("goals", "expected"), [("training", {False}), ("held_out", {True}), ("all", {False, True})]
)
def test_neither_the_task_nor_the_drill_strays_from_its_goals(lattice, goals, expected):
    task, held = (
        TaskSettings(held_out="medium", goals=goals),
        held_out_nodes(lattice.graph, "medium"),
    )
    now = Simulation(lattice, WorldSettings(agents=200), task, 0)
    assert set(held[now.task_step.goal_node]) == expected
    assert set(held[now.poses.node]) == {False, True}
    questions = GoalRelabelling(lattice, task, 8, 0).ask(
        now.poses.node[:30], now.poses.bearing_deg[:30]
    )
    asked = questions.goal_code[questions.asked]
    every_code = goal_code(lattice, task).of(np.arange(len(held)))
    assert set(held[cdist(asked.reshape(240, -1), every_code).argmin(axis=1)]) == expected


def test_a_city_within_one_square_cannot_hold_any_out(make_city):
    with pytest.raises(CitynavError, match="training goals on the coarse grid span 0 m"):
        start_nodes(make_city([(10, 10), (500, 10)]), TaskSettings(held_out="coarse"))
