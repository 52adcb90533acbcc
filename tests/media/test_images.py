import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFile

from lit_tasks.media.images import BACKGROUND, UnreadableImage, read_image
from lit_tasks.vision.preprocessing import PADDING, Preprocessing
from tests.helpers import FORMATS, REPOSITORY

CARD = [(200, 40, 40), (40, 180, 60), (40, 60, 200), (230, 220, 60)]
GREY = [(level,) * 3 for level in (88, 124, 70, 205)]
SPECIAL = {
    "grey.jpg": GREY,
    "grey-16bit.png": GREY,
    "palette-alpha.png": [*CARD[:3], BACKGROUND],
    "rgba.png": [*CARD[:3], BACKGROUND],
}
BROKEN = {"truncated.jpg": "is damaged", "empty.jpg": "is unreadable", "not-found-page.jpg": "is unreadable"}
READABLE = sorted(path.name for path in FORMATS.iterdir() if path.name not in BROKEN and path.name[0] != ".")


def quarters(pixels):
    height, width = pixels.shape[:2]
    return np.array([pixels[height * y // 4, width * x // 4] for y in (1, 3) for x in (1, 3)], dtype=int)


@pytest.mark.parametrize("name", READABLE)
def test_every_format_shows_the_card(name):
    image = read_image(FORMATS / name)
    assert image.mode == "RGB" and image.size == {"tiny.png": (12, 8), "strip.png": (1200, 40)}.get(name, (96, 64))
    assert abs(quarters(np.asarray(image)) - SPECIAL.get(name, CARD)).max() <= 6
    assert Preprocessing(32)(Image.open(FORMATS / name)).shape == (3, 32, 32)
    resized = Preprocessing(32)(FORMATS / name).permute(1, 2, 0).numpy()
    assert abs(quarters(resized) - SPECIAL.get(name, CARD)).max() <= 6


@pytest.mark.parametrize("name", BROKEN)
@pytest.mark.parametrize("at_least", [None, 8])
def test_broken_files_are_named_even_where_another_library_allows_them(name, at_least, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with pytest.raises(UnreadableImage, match=f"{name} {BROKEN[name]}"):
        read_image(FORMATS / name, at_least)


def test_without_a_heic_decoder_the_message_says_what_to_install():
    code = (
        "import sys, pathlib; sys.modules['pillow_heif'] = None; from lit_tasks.media.images import read_image as r; "
    )
    code += f"r(pathlib.Path({str(FORMATS / 'phone.HEIC')!r}))"
    assert (
        "pip install pillow-heif"
        in subprocess.run([sys.executable, "-c", code], cwd=REPOSITORY, capture_output=True, text=True).stderr
    )


def test_an_absurd_size_is_refused_before_decoding():
    Path("huge.ppm").write_bytes(b"P5 60000 60000 255 " + bytes(100))
    with pytest.raises(UnreadableImage, match="limit of 256 megapixels"):
        read_image(Path("huge.ppm"))


def test_large_jpegs_are_decoded_no_larger_than_needed():
    Image.new("RGB", (4000, 3000)).save("large.jpg")
    assert Preprocessing(224).whole(Path("large.jpg"), 1).shape == (375, 500, 3)
    assert Preprocessing(224, interpolation="nearest").whole(Path("large.jpg"), 1).shape == (3000, 4000, 3)


def test_pad_keeps_the_shape_and_crop_keeps_the_centre():
    wide = Image.new("RGB", (90, 30), "red")
    wide.paste("blue", (28, 0, 62, 30))
    padded, cropped = (Preprocessing(30, mode)(wide).permute(1, 2, 0) for mode in ("pad", "crop"))
    assert [tuple(padded[y, 1].tolist()) for y in (9, 10, 19, 20)] == [PADDING, (255, 0, 0), (255, 0, 0), PADDING]
    assert cropped.flatten(0, 1).unique(dim=0).tolist() == [[0, 0, 255]]


def test_nearest_takes_the_pixels_that_the_jetson_runtime_takes():
    pixels = np.random.default_rng(0).integers(256, size=(7, 10, 3), dtype=np.uint8)
    sampled = Preprocessing(4, interpolation="nearest")(Image.fromarray(pixels)).permute(1, 2, 0).numpy()
    assert np.array_equal(sampled, pixels[[0, 1, 3, 5]][:, [0, 2, 5, 7]])
