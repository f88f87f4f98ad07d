import numpy as np
import pytest
from PIL import Image

from utils.images import probe_image, read_image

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
