import io
import re
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from PIL import Image

from citynav.city.cameras.pictures import PictureError
from citynav.importers.bags.messages import frame_rgb


@pytest.mark.parametrize(
    ("encoding", "tile"),
    [
        ("rgba8", [[200, 100, 50, 255]]),
        ("bgra8", [[50, 100, 200, 255]]),
        ("bayer_rggb8", [[200, 100], [100, 50]]),
        ("bayer_gbrg8", [[100, 50], [200, 100]]),
        ("yuv422", [[91, 123, 175, 123]]),
    ],
)
def test_encodings_give_one_colour(encoding, tile):
    rows = np.tile(np.uint8(tile), (16 // len(tile), 32 if "a8" in encoding else 16))
    frame = SimpleNamespace(encoding=encoding, width=32, height=16, step=rows.shape[1], data=rows)
    assert frame_rgb(frame)[8, 16].tolist() == pytest.approx([200, 100, 50], abs=3)


@pytest.mark.parametrize(("encoding", "chroma"), [("nv12", [91, 175]), ("nv21", [175, 91])])
def test_planar_encodings(encoding, chroma):
    data = bytes([123] * 32 + chroma * 8)
    frame = SimpleNamespace(encoding=encoding, width=8, height=4, step=8, data=data)
    assert frame_rgb(frame)[2, 4].tolist() == pytest.approx([200, 100, 50], abs=3)


@pytest.mark.parametrize(("order", "scale"), [("<u2", 256), (">u2", 256), ("<u2", 16)])
def test_sixteen_bits_in_either_order(order, scale):
    data = (np.tile([[200, 100], [100, 50]], (4, 4)) * scale).astype(order).tobytes()
    told = {"width": 8, "height": 8, "step": 16, "data": data, "is_bigendian": order == ">u2"}
    assert frame_rgb(SimpleNamespace(encoding="bayer_rggb16", **told))[4, 4].tolist() == [
        200,
        100,
        50,
    ]
    assert frame_rgb(SimpleNamespace(encoding="mono16", **told))[0, 0].tolist() == [200] * 3


def test_a_compressed_mosaic_has_colour_and_video_is_named():
    Image.fromarray(np.tile(np.uint8([[200, 100], [100, 50]]), (4, 4))).save(
        file := io.BytesIO(), "PNG"
    )
    frame = SimpleNamespace(format="bayer_rggb8; png compressed ", data=file.getvalue())
    assert frame_rgb(frame)[4, 4].tolist() == [200, 100, 50]
    with pytest.raises(PictureError, match="h264 video"):
        frame_rgb(SimpleNamespace(format="h264", data=b"\0\0\0\1"))


@pytest.mark.parametrize(
    ("told", "given"),
    [
        ("jpeg", "bgr"),
        ("rgb8; jpeg compressed bgr8", "bgr"),
        ("rgb8; jpeg compressed rgb8", "rgb"),
        ("bgr8; png compressed rgb8", "rgb"),
        ("rgb8; tiff compressed ", "rgb"),
        ("bgr8; tiff compressed ", "bgr"),
    ],
)
def test_colours_are_in_the_order_that_image_transport_gave_to_opencv(told, given):
    pixels = np.full((8, 8, 3), [{"r": 200, "g": 100, "b": 50}[each] for each in given], np.uint8)
    data = cv2.imencode("." + re.search("jpeg|png|tiff", told)[0], pixels)[1].tobytes()
    rgb = frame_rgb(SimpleNamespace(format=told, data=data))
    assert rgb[4, 4].tolist() == pytest.approx([200, 100, 50], abs=3)
