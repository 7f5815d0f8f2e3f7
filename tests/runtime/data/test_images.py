import random

import numpy as np
import pytest
from PIL import ExifTags, Image, PngImagePlugin

from runtime.data import images
from runtime.data.images import fit_image, load_image
from runtime.errors import UserError

RED, WHITE = (255, 0, 0), (255, 255, 255)


@pytest.fixture
def reload(tmp_path):
    def reload(image, suffix="png", **options):
        image.save(tmp_path / f"image.{suffix}", **options)
        loaded = load_image(str(tmp_path / f"image.{suffix}"))
        assert loaded.mode == "RGB"
        return loaded

    return reload


@pytest.mark.parametrize("suffix", ["png", "tiff"])
@pytest.mark.parametrize(
    ("orientation", "upright"),
    [(1, [[1, 2, 3]]), (2, [[3, 2, 1]]), (3, [[3, 2, 1]]), (6, [[1], [2], [3]]), (8, [[3], [2], [1]])],
)
def test_orientation_is_applied_once(reload, suffix, orientation, upright):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    loaded = reload(Image.frombytes("L", (3, 1), bytes([1, 2, 3])), suffix, exif=exif)
    assert np.asarray(loaded)[..., 0].tolist() == upright
    assert ExifTags.Base.Orientation not in loaded.getexif()


def test_a_png_with_large_metadata(reload):
    (history := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", "<step/>" * 400_000, zip=True)
    assert reload(Image.new("RGB", (2, 2), RED), pnginfo=history).getpixel((0, 0)) == RED


def test_linked_folders_are_read_once(tmp_path, capsys):
    for name in ("photos/own/a.png", "photos/.hidden/b.png", "disk/c.ppm", "other/d.png"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    for link, target in {"more": "../disk", "alias": "own", "own/loop": "..", "up": "..", "nas": "../gone"}.items():
        (tmp_path / "photos" / link).symlink_to(target)
    assert images.find_images(tmp_path / "photos") == ["more/c.ppm", "own/a.png"]
    assert "nas leads nowhere" in capsys.readouterr().err


def test_damaged_exif_is_ignored(reload):
    assert reload(Image.new("RGB", (2, 1), RED), exif=b"Exif\0\0not a header").getpixel((0, 0)) == RED


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "options", "expected"),
    [
        ("RGBA", (255, 0, 0, 0), "png", {}, WHITE),
        ("RGBA", (255, 0, 0, 128), "png", {}, (255, 127, 127)),
        ("LA", (0, 51), "png", {}, (204, 204, 204)),
        ("P", RED, "png", {"transparency": 0}, WHITE),
        ("P", RED, "gif", {}, RED),
        ("RGB", RED, "png", {"transparency": RED}, WHITE),
        ("1", 1, "png", {}, WHITE),
        ("CMYK", (0, 255, 255, 0), "jpg", {"quality": 100}, RED),
        ("I;16", 100 * 257, "png", {}, (100, 100, 100)),
        ("I;16", 255, "png", {}, (1, 1, 1)),
        ("I;16", 500, "png", {"transparency": 500}, WHITE),
        ("I;16B", 100 * 257, "tiff", {}, (100, 100, 100)),
        ("F", 0.2, "tiff", {}, (51, 51, 51)),
    ],
)
def test_modes_become_rgb_on_white(reload, mode, colour, suffix, options, expected):
    assert reload(Image.new(mode, (8, 8), colour), suffix, **options).getpixel((0, 0)) == expected


def test_bad_files_are_named(tmp_path):
    image = Image.frombytes("RGB", (64, 64), random.Random(0).randbytes(64 * 64 * 3))
    image.save(tmp_path / "whole.jpg")
    image.save(tmp_path / "program.eps")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "whole.jpg").read_bytes()[:-500])
    (tmp_path / "page.jpg").write_text("<html>")
    (tmp_path / "huge.pgm").write_bytes(b"P5 9000 9000 255 ")
    (tmp_path / "vast.pgm").write_bytes(b"P5 90000 90000 255 ")
    causes = {
        "gone.jpg": "doesn't exist",
        "cut.jpg": "can't be decoded",
        "page.jpg": "isn't an image",
        "program.eps": "isn't an image",
        "huge.pgm": "has over 80,000,000 pixels",
        "vast.pgm": "has over 80,000,000 pixels",
    }
    for name, cause in causes.items():
        with pytest.raises(UserError, match=f"{name} {cause}"):
            load_image(tmp_path / name)


def test_the_limit_on_file_size(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MAX_IMAGE_BYTES", 10)
    (tmp_path / "big.png").write_bytes(bytes(11))
    with pytest.raises(UserError, match="MiB; shrink it"):
        images.read_image_bytes(tmp_path / "big.png")
    with pytest.raises(UserError, match="MiB; shrink it"):
        images.decode_image(bytes(11), "the embedded image")


def test_an_unpacked_image_that_was_cut_short_is_written_again(tmp_path):
    images.unpack_image(b"whole", tmp_path).write_bytes(b"wh")
    assert images.unpack_image(b"whole", tmp_path).read_bytes() == b"whole"


@pytest.mark.parametrize("size", [(640, 480), (32, 32), (32, 640), (1024, 1024)])
def test_an_ordinary_image_is_unchanged(size):
    image = Image.new("RGB", size)
    assert fit_image(image, 1024**2) is image


@pytest.mark.parametrize(
    ("size", "max_pixels", "expected"),
    [
        ((800, 600), 120_000, (400, 300)),
        ((332, 27), 1024**2, (332, 32)),
        ((1, 1), 1024**2, (32, 32)),
        ((4096, 18), 1024**2, (4096, 205)),
        ((18, 4096), 1024, (32, 32)),
    ],
)
def test_fitted_sizes(size, max_pixels, expected):
    assert fit_image(Image.new("RGB", size), max_pixels).size == expected


def test_padding_is_white_and_centred():
    pixels = np.asarray(fit_image(Image.new("RGB", (100, 2), RED), 1024**2))
    assert (pixels[15:17] == RED).all() and (pixels[:15] == 255).all() and (pixels[17:] == 255).all()


def test_any_shape_fits_any_limit():
    generator = random.Random(0)
    for _ in range(300):
        size = [int(2 ** generator.uniform(0, top)) for top in generator.sample([9, 12], 2)]
        max_pixels = int(2 ** generator.uniform(10, 18))
        fitted = fit_image(Image.new("RGB", size), max_pixels)
        short, long = sorted(fitted.size)
        assert short >= 32 and long <= 20 * short and short * long <= max_pixels
        assert fit_image(fitted, max_pixels) is fitted
