"""Pictures and videos come out the way up and as bright as they are meant to be seen. Pillow is the reference."""

import io
import struct

import cv2
import numpy as np
import pytest
from hypothesis import given, strategies
from PIL import Image, ImageOps

from tunefarm.device.onboard.detect_options import DetectError
from tunefarm.device.onboard.sources import open_source, read_image

RGB = np.array([[(250, 20, 20), (20, 200, 20)], [(20, 20, 220), (200, 200, 200)]], np.uint8).repeat(24, 0).repeat(32, 1)
GREY = RGB[..., 1]


def saved(image, kind, orientation=1, **options):
    exif = Image.Exif()
    exif[274] = orientation
    file = io.BytesIO()
    image.save(file, kind, exif=exif, **options)
    return file.getvalue()


def read(folder, data):
    (folder / "in.png").write_bytes(data)
    return read_image(str(folder / "in.png"))


def assert_shows(picture, rgb):
    assert picture.shape == rgb.shape and picture.flags.c_contiguous
    assert np.abs(picture[..., ::-1].astype(int) - rgb).mean() < 6


@pytest.mark.parametrize("kind", ["jpeg", "png", "webp", "tiff", "avif"])
def test_every_orientation_is_obeyed(tmp_path, kind):
    for orientation in range(1, 9):
        upright = Image.fromarray(RGB)
        upright.getexif()[274] = orientation
        picture = read(tmp_path, saved(Image.fromarray(RGB), kind, orientation))
        assert_shows(picture, np.asarray(ImageOps.exif_transpose(upright)))


@pytest.mark.parametrize("white", [1, 100, 255, 1023, 65535])
@pytest.mark.parametrize(("magic", "source"), [(2, GREY), (3, RGB), (5, GREY), (6, RGB), (7, GREY), (7, RGB)])
def test_netpbm_is_scaled_by_its_own_white(tmp_path, magic, source, white):
    values = np.rint(source / 255 * white).astype(">u2" if white > 255 else "u1").reshape(48, 64, -1)
    header = f"P{magic}\n# 3 by 4\n64 48\n{white}\n"
    if magic == 7:
        header = f"P7\nWIDTH 64\nHEIGHT 48\nDEPTH {values.shape[2]}\nMAXVAL {white}\nENDHDR\n"
    data = header.encode() + (values.tobytes() if magic > 3 else " ".join(map(str, values.flat)).encode())
    assert (read(tmp_path, data)[..., ::-1] == np.rint(values * 255.0 / white)).all()
    with pytest.raises(DetectError, match="cut short"):
        read(tmp_path, data[:-20])


def encoded(suffix, array):
    return cv2.imencode(suffix, array)[1].tobytes()


def test_sixteen_bits_and_cmyk_are_read(tmp_path):
    for suffix in (".png", ".tif"):
        assert_shows(read(tmp_path, encoded(suffix, RGB[..., ::-1] * np.uint16(257))), RGB)
    assert_shows(read(tmp_path, saved(Image.fromarray(RGB).convert("CMYK"), "jpeg")), RGB)


REFUSED = {
    "10 bits in a png": (encoded(".png", GREY * np.uint16(4)), "nearly black"),
    "14 bits in a tiff": (encoded(".tif", GREY * np.uint16(64)), "nearly black"),
    "float tiff": (encoded(".tif", RGB / np.float32(255)), "what is white"),
    "signed tiff": (encoded(".tif", GREY * np.int16(128)), "what is white"),
    "pfm": (encoded(".pfm", RGB / np.float32(255)), "what is white"),
    "lab": (saved(Image.fromarray(RGB).convert("LAB"), "tiff"), "Lab colours"),
    "raw": (saved(Image.fromarray(RGB), "tiff", tiffinfo={254: 1}), "begins with a preview"),
    "above white": (b"P5 1 1 100 \xff", "says that white is 100"),
    "heic": (b"\0\0\0\x10ftypheic\0\0\0\0", "Convert it"),
}


@pytest.mark.parametrize(("data", "message"), REFUSED.values(), ids=REFUSED)
def test_what_would_be_seen_wrongly_is_refused(tmp_path, data, message):
    with pytest.raises(DetectError, match=message):
        read(tmp_path, data)


SMALL = [saved(Image.fromarray(RGB[20:28, 28:36]), kind, 6) for kind in ("jpeg", "png", "webp", "tiff", "avif")]


@given(strategies.sampled_from([*SMALL, b"P6 1 1 255 abc"]), strategies.integers(0, 500), strategies.integers(0, 255))
def test_a_damaged_header_gives_a_picture_or_a_message(tmp_path_factory, data, place, byte):
    damaged = bytearray(data)
    damaged[place % len(data)] = byte
    try:
        assert read(tmp_path_factory.getbasetemp(), damaged).shape[2] == 3
    except DetectError as error:
        assert "in.png" in str(error)


@pytest.mark.parametrize(
    ("matrix", "shown"),
    [
        ((1, 0, 0, 1), RGB),
        ((0, 1, -1, 0), np.rot90(RGB, -1)),
        ((-1, 0, 0, -1), np.rot90(RGB, 2)),
        ((0, -1, 1, 0), np.rot90(RGB)),
        ((-1, 0, 0, 1), RGB[:, ::-1]),
        ((0, 1, 1, 0), RGB.transpose(1, 0, 2)),
    ],
)
def test_a_phones_video_is_turned_as_its_track_says(tmp_path, write_video, matrix, shown):
    video = write_video(tmp_path / "in.mp4", [np.ascontiguousarray(RGB[..., ::-1])] * 2)
    data = bytearray(video.read_bytes())
    struct.pack_into(">ii4xii", data, data.rindex(b"tkhd") + 44, *(value << 16 for value in matrix))
    video.write_bytes(data)
    assert_shows(next(open_source(str(video)).frames()).picture, shown)
