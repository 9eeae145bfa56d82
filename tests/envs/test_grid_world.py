import numpy as np
import pytest

from citynav import CitynavError, GridWorld

ABSOLUTE, RELATIVE = (3, 3, "absolute"), (3, 3, "relative", 1)
TWO = [(1, 1, 0), (2, 0, 3, "reflect", False)]
# Recorded from the original: arguments, obstacles, the first state, and the steps from there.
GOLDEN = {
    "A": (ABSOLUTE, {}, [(1, 1, 0)], "0 0 2 2 1 1 0", [
        (1, "0 0 2 2 1 1 0", -1.1), (4, "1 0 1 2 0 1 0", -0.1), (2, "1 1 1 1 0 0 0", -1.1),
        (0, "1 1 1 1 0 0 0", -1.1), (2, "1 2 1 0 0 -1 0", -0.1), (4, "2 2 0 0 -1 -1 0", 0.9),
    ]),
    "B": (ABSOLUTE, {}, [(1, 1, 1)], "0 0 2 2 1 1 1", [
        (0, f"0 0 2 2 {end}", -0.1) for end in ("1 0 2", "1 1 2", "1 2 1", "1 1 1", "1 0 2")
    ]),
    "C": (ABSOLUTE, {}, [(1, 0, 3)], "0 0 2 2 1 0 3", [(4, "1 0 1 2 -1 0 4", -0.1)]),
    "D": (ABSOLUTE, {}, [(0, 1, 1)], "0 0 2 2 0 1 1", [(3, "0 0 2 2 0 0 2", -2.1)]),
    "E": (ABSOLUTE, {}, [(1, 0, 1)], "0 0 2 2 1 0 1", [
        (0, "0 0 2 2 1 0 2", -0.1), (0, "0 0 2 2 1 1 2", -0.1),
    ]),
    "F": ((2, 1, "absolute"), {}, [(1, 0, 0)], "0 0 1 0 1 0 0", [(4, "1 0 0 0 0 0 0", -1.1)]),
    "G": (RELATIVE, {}, TWO, "9 9 9 9 0 0 9 0 0 2 2", [
        (2, "9 0 3 9 0 0 9 0 0 2 1", -0.1), (4, "4 0 0 0 0 0 0 0 8 1 1", -1.1),
    ]),
    "H": (RELATIVE, {"dir_included_in_state": False}, TWO, "9 9 9 9 0 0 9 0 7 2 2", [
        (2, "9 0 7 9 0 7 9 0 0 2 1", -0.1), (4, "7 0 0 0 7 0 0 0 8 1 1", -1.1),
    ]),
    "I": (RELATIVE, {"goal_included_in_state": False}, [], "9 9 9 9 0 0 9 0 0", [
        (4, "9 9 9 0 0 0 0 0 0", -0.1), (2, "0 0 0 0 0 0 0 0 0", -0.1),
    ]),
}  # fmt: skip


def numbers(text):
    return list(map(int, text.split()))


@pytest.mark.parametrize("case", GOLDEN)
def test_golden_transitions(case):
    arguments, options, obstacles, first, steps = GOLDEN[case]
    env = GridWorld(*arguments, **options)
    for obstacle in obstacles:
        env.add_obstacles(*obstacle)
    for _ in range(2):  # unlike the original's, a reset puts the obstacles back
        assert env.reset() == numbers(first) and env.state_size == len(numbers(first))
        for action, state, reward in steps:
            assert env.step(action) == (numbers(state), pytest.approx(reward), reward > 0)


def test_the_blogs_calls_work(capsys):
    env = GridWorld(7, 7, [4, 5])
    assert (env.state_size, env.action_size, env.DELAY) == (27, 5, 1)
    env.add_obstacles(1, 1, 0, "random")
    env.add_obstacles(2, 2, 1, "reflect")
    env.add_obstacles(2, 4, 0, "reflect", include_state=False)
    env.obstacle_reward, env.goal_reward, env.DELAY = -1, 1, 0
    env.alive_reward, env.unavailable_reward = -0.25, -2
    assert env.reset()[-2:] == [4, 5]
    assert env.step(1, True)[1:] == (-2.25, False)
    assert capsys.readouterr().out.endswith(
        "|# # # # G # # |\n|# # # # # # # |\n" + "-" * 16 + "\n"
    )


def test_drawings_are_the_originals(capsys):
    env = GridWorld(*ABSOLUTE)
    env.add_obstacles(1, 1, 0)
    env.DELAY = 0
    env.step(1, True)
    assert capsys.readouterr().out.splitlines() == [
        "state:[0, 0, 2, 2, 1, 1, 0], reward:-1.1, action:^",
        *["--------", "|A # # |", "|# O # |", "|# # G |", "--------"],
    ]
    env = GridWorld(*RELATIVE)
    env.add_obstacles(2, 1, 3)
    env.DELAY = 0
    env.step(4, show=True)
    assert capsys.readouterr().out.splitlines() == [
        *["state:", "9 9 9 ", "0 0 0 ", "0 3 0 ", "[1, 2]", "reward:-0.1, action:>"],
        *["--------", "|S A # |", "|# < # |", "|# # G |", "--------"],
    ]


def test_a_start_and_a_goal_are_honoured_and_work_before_any_reset():
    env = GridWorld(5, 4, "absolute", start=[1, 2], goal=[2, 2])
    assert env.step(7) == ([1, 2, 1, 0], pytest.approx(-1.1), False)
    assert env.step(np.int64(4)) == ([2, 2, 0, 0], pytest.approx(0.9), True)
    assert env.step(0)[1:] == (pytest.approx(0.9), True)


def test_the_later_empty_code_tells_a_still_obstacle_from_nothing():
    env = GridWorld(*RELATIVE, empty_code=6)
    env.add_obstacles(1, 1, 0)
    assert env.reset() == numbers("9 9 9 9 6 6 9 6 0 2 2")


def test_random_ends_avoid_obstacles_and_each_other():
    env = GridWorld(3, 1, "absolute", start_method="random", goal_method="random", seed=0)
    env.add_obstacles(1, 0)
    assert {tuple(env.reset()[:3]) for _ in range(50)} == {(0, 0, 2), (2, 0, -2)}


def test_a_seed_repeats():
    def states(seed):
        env = GridWorld(5, 5, start_method="random", goal_method="random")
        env.add_obstacles(2, 2, 0, "random")
        return [env.reset(seed=seed)] + [env.step(0)[0] for _ in range(20)]

    assert states(1) == states(1) != states(2)


def test_bad_arguments_are_named_and_change_nothing():
    with pytest.raises(CitynavError, match="state_mode is 'polar'"):
        GridWorld(3, 3, "polar")
    with pytest.raises(CitynavError, match=r"goal \[3, 0\] is off the 3x3 grid"):
        GridWorld(3, 3, goal=[3, 0])
    with pytest.raises(CitynavError, match="no free cell"):
        GridWorld(1, 1, goal_method="random")
    env = GridWorld(*ABSOLUTE)
    with pytest.raises(CitynavError, match=r"obstacle \[-1, 2\] is off the 3x3 grid"):
        env.add_obstacles(-1, 2)
    assert env.reset() == [0, 0, 2, 2]
