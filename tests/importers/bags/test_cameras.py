import numpy as np
import pavement_world
import pytest

from citynav.city.view_sizes import DEFAULT_BAND
from citynav.errors import CitynavError
from citynav.importers.bags.reader import open_bags
from citynav.importers.source import Reading


@pytest.fixture
def film(new_bag, tmp_path):
    """Adds a camera, with a white dot in its picture, to a drive east."""
    bag = new_bag(tmp_path)
    for second in range(2):
        bag.fix(second, 1.0, second * 1e-4)

    def add(topic, size=(80, 64), frame="", dot=(40, 32), rgb=None):
        if rgb is None:
            rgb = np.full((*size[::-1], 3), 40, np.uint8)
            rgb[dot[1] - 1 : dot[1] + 1, dot[0] - 1 : dot[0] + 1] = 255
        for second in range(2):
            bag.picture(second, rgb, topic, frame)
        return bag

    return add


@pytest.mark.parametrize(
    ("topic", "size", "info", "span_deg"),
    [
        ("image_raw", (80, 64), {}, 90),
        ("image_raw/compressed", (40, 32), {}, 90),
        ("image_rect_color", (80, 64), {}, 53.1),
        ("image_raw", (20, 10), {"roi": (20, 22, 20, 40), "binning": 2}, 53.1),
        ("image_raw", (80, 64), {"model": "equidistant"}, 114.6),
        ("image_raw", (128, 64), {"size": (128, 64), "focal_px": 64}, 90),
        ("image_raw", (80, 64), {"focal_px": 0}, 70),
    ],
)
def test_the_lens_is_camera_infos_or_else_the_options(film, shots_of, topic, size, info, span_deg):
    bag = film(f"/cam/{topic}", size)
    bag.info("/cam/camera_info", **info)
    assert shots_of(bag.save(), field_of_view=70)[0].span_deg == pytest.approx(span_deg, abs=1.5)


@pytest.mark.parametrize(
    ("info", "why"), [({"focal_px": 0}, "not calibrated"), ({"size": (80, 40)}, "80x40")]
)
def test_without_a_lens_the_option_is_named(film, shots_of, info, why):
    (bag := film("/cam/image_raw")).info("/cam/camera_info", **info)
    with pytest.raises(CitynavError, match=f"{why}.*--field-of-view"):
        shots_of(bag.save())


def test_twin_fisheyes_are_no_sphere_but_a_cropped_panorama_is(film, shots_of):
    down, across = np.mgrid[:64, :128]
    discs = np.hypot(down - 31.5, across % 64 - 31.5) < 32
    film("/dual", rgb=np.uint8(discs[..., None] * [150, 90, 40]))
    bag = film("/pano", rgb=np.uint8((abs(down - 31.5) < 12)[..., None] * [150, 90, 40]))
    assert shots_of(bag.save())[0].span_deg == 360
    with pytest.raises(CitynavError, match="twin fisheye"):
        shots_of(bag.path, topic=("/dual",))


def test_a_rig_gives_each_way_once(film, shots_of):
    for name, yaw_deg in {"front/left": 0, "front/right": 0, "side": 90, "back": 180}.items():
        for form in ("image_raw", "image_raw/compressed", "depth/image_raw"):
            bag = film(f"/{name}/{form}", frame=f"{name}_optical")
        bag.tf("base_link", name, (yaw_deg, 0, 0))
        bag.tf(name, f"{name}_optical", (-90, 0, -90))
    film("/loose/image_raw", frame="loose")
    bag.imu(0, 90)
    shots = [shot for shot in shots_of(bag.save(), field_of_view=90) if shot.name.endswith("0")]
    assert {
        shot.camera: (round(shot.mount_deg), round(shot.heading_deg) % 360) for shot in shots
    } == {
        "front_left_image_raw": (0, 90),
        "side_image_raw": (270, 0),
        "back_image_raw": (180, 270),
    }
    chosen = shots_of(bag.path, field_of_view=90, topic=("/side/image_raw",))
    assert [shot.mount_deg for shot in chosen] == [270, 270]


@pytest.mark.parametrize(
    ("mount_deg", "imu", "dot", "right_up_deg"),
    [
        ((0, -10, 0), {"pitch_deg": -5}, (40, 32), (0, 15)),
        ((90, 0, 0), {"roll_deg": 8}, (40, 32), (0, 8)),
        ((0, 0, 90), {}, (50, 32), (0, -14)),
        ((0, 0, 180), {"roll_deg": 90}, (50, 32), (-14, 0)),
    ],
)
def test_pictures_are_levelled(film, mount_deg, imu, dot, right_up_deg):
    (bag := film("/image", frame="camera_optical", dot=dot)).tf("base_link", "camera", mount_deg)
    bag.tf("camera", "camera_optical", (-90, 0, -90))
    bag.imu(0, 90, **imu)
    with open_bags([bag.save()], Reading(field_of_view=90)) as [recording]:
        [(_, job)] = recording.decoders(["frame000000"])
        rows, columns = np.nonzero(job(DEFAULT_BAND).rgb[..., 0] > 150)
    width, height = DEFAULT_BAND
    found = np.array([columns.mean() - (width - 1) / 2, (height - 1) / 2 - rows.mean()])
    assert found * 360 / width == pytest.approx(right_up_deg, abs=1)


def test_frames_that_lack_the_optical_rotation_have_x_ahead(film, shots_of):
    for name, yaw_deg in {"front": 0, "left": 90}.items():
        bag = film(f"/{name}/image", frame=f"{name}_optical_frame")
        bag.tf("base_link", f"{name}_optical_frame", (yaw_deg, 10, 0))
    shots = shots_of(bag.save(), field_of_view=90)
    assert {shot.camera: shot.mount_deg for shot in shots} == {"front_image": 0, "left_image": 270}
    assert shots[0].span_deg == pytest.approx(90, abs=2)


def test_a_camera_that_looks_at_the_ground_is_refused(film, shots_of):
    (bag := film("/image", frame="camera_optical")).tf("base_link", "camera", (0, 90, 0))
    bag.tf("camera", "camera_optical", (-90, 0, -90))
    with pytest.raises(CitynavError, match=r"make /image point straight down.*/tf_static"):
        shots_of(bag.save(), field_of_view=70)


def test_a_transport_finds_its_cameras_info(film, shots_of):
    (bag := film("/cam/image_raw/ffmpeg")).info("/cam/camera_info")
    bag.info("/other/camera_info", focal_px=80)
    assert shots_of(bag.save())[0].span_deg == pytest.approx(90, abs=1.5)


def test_a_rig_without_mounts_is_aimed_by_its_pictures(new_bag, tmp_path, pavement, shots_of):
    bag = new_bag(tmp_path, is_prompt=True)
    for name, left_deg in {"one": 0, "two": 180}.items():
        drive = pavement.drive((24, 44), left_deg=left_deg)
        bag.info(f"/{name}/camera_info", drive.rgb.shape[2:0:-1], pavement_world.FOCAL_PX)
        for time_s, rgb in zip(drive.time_s, drive.rgb, strict=True):
            bag.picture(time_s, rgb, f"/{name}/image")
    for time_s, place in zip(drive.time_s, drive.place, strict=True):
        bag.pose(time_s, place.real, place.imag, 0)
    with pytest.raises(CitynavError, match="which way each points: choose one with --topic"):
        shots_of(bag.save(), origin=pavement.origin)
    city = pavement.city(bag.path, origin=pavement.origin, topic=("one/image", "two/image"))
    poses = city.keyframes().poses
    for sequence, bearing_deg in enumerate([90, 270]):
        assert poses.bearing_deg[poses.sequence == sequence] == pytest.approx(bearing_deg, abs=10)
    assert poses.sequence.max() == 1
