import numpy as np
import pytest

from citynav.errors import CitynavError
from citynav.perception.changes import CHANGES, ViewChanger, expand_changes

SKY, WALL = (90, 150, 230), (150, 80, 60)


def street(agents=8, height=84, width=84):
    """Blue sky above a textured wall."""
    view = np.random.default_rng(0).integers(-50, 50, (height, width, 1)) + WALL
    view[: height // 3] = SKY
    return np.tile(view.astype(np.uint8), (agents, 1, 1, 1))


def steps(name, views, firsts, seed=0, bearing_deg=0.0):
    changer, agents = ViewChanger(name, len(views), seed, 60), len(views)
    return [changer(views, np.full(agents, bearing_deg), np.full(agents, f)) for f in firsts]


@pytest.mark.parametrize("size", [(84, 84), (31, 57), (224, 224)])
@pytest.mark.parametrize("name", [*CHANGES, "mixed", "blank"])
def test_every_change_is_visible_and_seeded_at_any_size(name, size):
    views = street(8, *size)
    [changed], [again] = (steps(name, views, [True], bearing_deg=359.9) for _ in range(2))
    assert (changed.shape, changed.dtype) == (views.shape, np.uint8)
    assert (abs(changed.astype(int) - views).mean(axis=(1, 2, 3)) > 3).all()
    np.testing.assert_array_equal(changed, again)
    np.testing.assert_array_equal(views, street(8, *size))


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_lasts_for_its_episode_but_noise_is_new_in_each_frame(name):
    start, later, next_episode = steps(name, street(), [True, False, True])
    assert (start == later).all() == (name != "noise")
    assert (start != next_episode).any()
    assert (start != steps(name, street(), [True], seed=1)[0]).any()


def test_a_van_slides_across_the_view_as_the_camera_turns():
    views, changer = np.zeros((16, 84, 84, 3), np.uint8), ViewChanger("occlusion", 16, 0, 60)
    before, after = (
        changer(views, np.full(16, deg), np.full(16, deg == 0)).any(axis=(1, 3)).argmax(axis=1)
        for deg in (0, 5)
    )
    assert 5 <= np.median(before - after) <= 9


def test_the_sky_is_replaced_and_walls_only_dulled():
    views = street()
    [changed] = steps("sky", views, [True])
    assert np.ptp(changed[:, :27], axis=-1).max() < 20
    assert np.corrcoef(changed[0, 29:, :, 0].ravel(), views[0, 29:, :, 0].ravel())[0, 1] > 0.99


def test_mixed_deals_each_change_once_in_eight_episodes():
    [changed] = steps("mixed", street(16), [True])
    assert (np.ptp(changed, axis=-1).max(axis=(1, 2)) == 0).sum() == 2  # the grey ones


def test_all_is_the_eight_and_a_wrong_name_is_refused():
    assert expand_changes(["exposure", "all", "blank"]) == [*CHANGES, "blank"]
    assert len(CHANGES) == 8
    with pytest.raises(CitynavError, match=r"'color' is not a change.*colour"):
        expand_changes(["color"])
