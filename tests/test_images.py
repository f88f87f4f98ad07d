import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image

from tests.helpers import read_labels, write
from utils.images import probe_image, read_image
from utils.inference.pictures import as_rgb
from utils.inference.sources import find_sources

RAMP = np.tile(np.linspace(0, 255, 64).round().astype(np.uint8), (32, 1))


@pytest.mark.parametrize(
    ("image", "suffix"),
    [
        (Image.fromarray(RAMP), "png"),
        (Image.fromarray(RAMP).convert("P"), "png"),
        (Image.fromarray(RAMP).convert("LA"), "png"),
        (Image.fromarray(RAMP).convert("RGBA"), "tif"),
        (Image.fromarray(RAMP).convert("CMYK"), "jpg"),
        (Image.fromarray(RAMP.astype(np.uint16) * 257), "png"),
        (Image.fromarray(RAMP.astype(np.uint16) * 16), "tif"),
        (Image.fromarray(RAMP.astype(np.float32) / 255), "tif"),
    ],
)
def test_any_mode_keeps_its_contrast(tmp_path, image, suffix):
    image.save(tmp_path / f"a.{suffix}", quality=100)
    np.testing.assert_allclose(read_image(tmp_path / f"a.{suffix}").astype(int), np.dstack([RAMP] * 3), atol=2)


def patch_on(ground, patch, dtype=np.uint16):
    """A 48 x 32 image with a patch at row 10, column 10."""
    pixels = np.full((32, 48, *np.shape(ground)), ground, dtype)
    pixels[6:14, 6:14] = patch
    return pixels


@pytest.mark.parametrize("suffix", ["png", "tif", "ppm"])
@pytest.mark.parametrize("gain", [0.25, 1, 16])
def test_deep_colour_is_scaled_by_the_depth_in_use(suffix, gain):
    cv2.imwrite(f"a.{suffix}", (patch_on((800, 800, 800), (400, 1200, 4000)) * gain).astype(np.uint16))
    image = read_image(f"a.{suffix}")
    assert (image[10, 10].tolist(), image[0, 0].tolist()) == ([249, 75, 25], [50, 50, 50])


def test_deep_colour_keeps_its_transparency_and_its_pages():
    cv2.imwrite("a.png", patch_on((800, 800, 800, 0), (400, 1200, 4000, 65535)))
    assert read_image("a.png")[[0, 10], 10].tolist() == [[255, 255, 255], [249, 75, 25]]
    cv2.imwritemulti("a.tif", [patch_on((0, 0, 0), (4000, 0, red)) for red in (400, 1200)])
    assert [frame.rgb()[10, 10, 0] for frame in find_sources(["a.tif"])[0].frames()] == [25, 75]


@pytest.mark.parametrize(
    ("suffix", "ground", "patch", "dtype", "dead"),
    [
        ("png", 29300, 29900, np.uint16, 0),
        ("tif", 7300, 7450, np.uint16, 65535),
        ("tif", 21.5, 36.6, np.float32, np.nan),
        ("tif", 294.6, 309.7, np.float32, np.inf),
    ],
)
def test_a_narrow_band_is_stretched_in_spite_of_a_dead_pixel(suffix, ground, patch, dtype, dead):
    values = patch_on(ground, patch, dtype)
    values[20, 30] = dead
    cv2.imwrite(f"a.{suffix}", values)
    assert read_image(f"a.{suffix}")[[0, 10], 10, 0].tolist() == [0, 255]


@pytest.mark.parametrize(
    ("ground", "patch", "dtype", "levels"),
    [(100, 120, np.int64, [100, 120]), (100.2, 120.2, float, [100, 120]), (29300, 29900, np.uint16, [0, 255])],
)
def test_an_array_is_stretched_only_if_it_holds_more_than_bytes(ground, patch, dtype, levels):
    assert as_rgb(patch_on(ground, patch, dtype), bgr=False)[[0, 10], 10, 0].tolist() == levels


def test_a_tiled_heic_photo_is_read_whole(shared):
    (source,) = find_sources([str(shared / "field/heic-tiles/photo.heic")])
    (frame,) = source.frames()
    assert (source.is_video, frame.bgr.shape) == (False, (128, 192, 3))
    red, green, blue, yellow = frame.rgb()[[9, 9, -9, -9], [9, -9, 9, -9]]
    assert (red.argmax(), green.argmax(), blue.argmax(), yellow.argmin()) == (0, 1, 2, 2)


@pytest.mark.parametrize("name", ["a.HEIC", "a.jpg"])
def test_a_turned_10_bit_heic_photo_is_upright_in_a_dataset_under_any_name(tmp_path, name):
    stored = np.dstack([np.rot90(RAMP).astype(np.uint16) * 257] * 3)
    exif = Image.Exif()
    exif[0x0112] = 6
    write(tmp_path / "set/a.txt", "0 0.5 0.5 0.5 0.5")
    write(tmp_path / "set/classes.txt", "cat")
    pillow_heif.from_bytes("RGB;16", (32, 64), stored.tobytes()).save(f"set/{name}", exif=exif.tobytes(), quality=95)
    np.testing.assert_allclose(read_image(f"set/{name}")[..., 0].astype(int), RAMP, atol=3)
    assert read_labels("set") == {name: [("cat", False, 16, 8, 48, 24)]}


def test_transparent_pixels_are_white(tmp_path):
    Image.new("RGBA", (4, 4), (200, 0, 0, 0)).save(tmp_path / "a.png")
    assert (read_image(tmp_path / "a.png") == 255).all()


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_rotation_is_undone(tmp_path, suffix, orientation, turns):
    exif, path = Image.Exif(), tmp_path / f"a.{suffix}"
    exif[0x0112] = orientation
    Image.fromarray(np.rot90(RAMP, turns)).save(path, exif=exif, quality=100)
    assert probe_image(path).size == (64, 32)
    np.testing.assert_allclose(read_image(path)[..., 0].astype(int), RAMP, atol=3)
