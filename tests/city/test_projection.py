import ctypes
import mmap

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import map_coordinates

from citynav.city import projection
from citynav.city.projection import Projector, ViewSettings
from citynav.city.view_sizes import Band


def slow_view(panorama, heading_deg, bearing_deg, view):
    """A pinhole camera's rays, turned in three dimensions and looked up one by one."""
    height, width, _ = panorama.shape
    focal = view.size_px / 2 / np.tan(np.radians(view.field_of_view_deg / 2))
    across = np.arange(view.size_px) - (view.size_px - 1) / 2
    up, right = np.meshgrid(-across, across, indexing="ij")
    turn = np.radians(bearing_deg - heading_deg)
    east = focal * np.sin(turn) + right * np.cos(turn)
    north = focal * np.cos(turn) - right * np.sin(turn)
    column = (np.arctan2(east, north) / (2 * np.pi) + 0.5) * width - 0.5
    row = height / 2 - np.arctan2(up, np.hypot(east, north)) / (2 * np.pi) * width - 0.5
    planes = panorama.astype(float).transpose(2, 0, 1)
    return np.dstack([map_coordinates(p, [row, column], order=1, mode="grid-wrap") for p in planes])


@given(
    st.sampled_from([(96, 512), (208, 416), (24, 48)]),
    st.floats(0, 360),
    st.floats(-720, 720),
    st.sampled_from([(84, 60), (33, 45), (98, 66)]),
)
def test_matches_a_slow_pinhole_camera(size, heading_deg, bearing_deg, lens):
    settings = ViewSettings(size_px=lens[0], field_of_view_deg=lens[1])
    panoramas = np.random.default_rng(0).integers(0, 256, (2, *size, 3), np.uint8)
    projector = Projector(panoramas, np.array([0, heading_deg]), settings)
    view = projector.views(np.array([0, 1]), np.array([0, bearing_deg]))[1]
    assert np.abs(view - slow_view(panoramas[1], heading_deg, bearing_deg, settings)).max() <= 2


def test_a_mark_clockwise_of_the_heading_shows_on_the_right():
    panorama = np.zeros((360, 720, 3), np.uint8)
    cv2.circle(panorama, (360 + 40, 180), 2, (255, 255, 255), -1)
    view = Projector(panorama[None], np.array([100.0])).views(np.array([0]), np.array([100.0]))
    column = view[0, :, :, 0].sum(axis=0).argmax()
    assert column == pytest.approx(
        41.5 + 42 * np.tan(np.radians(20)) / np.tan(np.radians(30)), abs=1
    )


def test_a_bearing_that_is_not_a_number_is_refused(town):
    with pytest.raises(ValueError, match="finite"):
        town.views(np.array([0]), np.array([np.nan]))


@pytest.mark.parametrize("node", [-1, 200])
def test_a_node_that_is_not_there_is_refused(town, node):
    with pytest.raises(IndexError):
        town.views(np.array([node]), np.zeros(1))


def fenced(array, at_end):
    """A copy that ends, or starts, at a page on which any read or write is a segmentation fault."""
    page = mmap.PAGESIZE
    room = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for fence in (0, page + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + fence), page, 0) == 0
    start = page + (room - array.nbytes if at_end else 0)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[:] = array
    return copy


def test_every_size_is_right_and_stays_inside_its_buffers(monkeypatch):
    compiled, rng = projection._project, np.random.default_rng(0)

    def between_fences(*arrays):
        for at_end in (False, True):
            copies = [fenced(array, at_end) for array in arrays]
            compiled(*copies)
        arrays[-1][:] = copies[-1]

    monkeypatch.setattr(projection, "_project", between_fences)
    # The last reaches the lowest row, and the bearings the first and the last column.
    fields_deg, bearing_deg = (20, 45.5, 60, 90, 120, 67.5, 67.5), np.array([180, -1e-20, 179.9])
    for size_px in range(32, 225):
        view = ViewSettings(size_px=size_px, field_of_view_deg=fields_deg[size_px % 7])
        band = Band.for_view(32, view.field_of_view_deg)
        panoramas = rng.integers(0, 256, (2, *band.shape), np.uint8)
        views = Projector(panoramas, np.zeros(2), view).views(np.array([0, 1, 1]), bearing_deg)
        # Two more rows stand for the half pixel between the outer rows' centres and their edges.
        whole = np.pad(panoramas[1], ((1, 1), (0, 0), (0, 0)), "edge")
        assert np.abs(views[2] - slow_view(whole, 0, bearing_deg[2], view)).max() <= 2, view


def test_what_the_compiled_loop_would_read_past_is_refused():
    panoramas = np.zeros((2, 4, 8, 3), np.uint8)
    for wrong in (panoramas[:1], panoramas[..., :1], panoramas[:, :1, :2], panoramas.astype(int)):
        with pytest.raises(ValueError, match="panorama"):
            Projector(wrong, np.zeros(2))
    with pytest.raises(IndexError):
        Projector(panoramas, np.zeros(2)).views(np.array([True, False]), np.zeros(1))
