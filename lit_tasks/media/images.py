"""Decode any ordinary photo to upright 8-bit RGB."""

import functools
import io
import math
import warnings
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from lit_tasks.errors import UnreadableFile, first_line, install_hint

EXTENSIONS = frozenset(
    ".jpg .jpeg .jpe .jfif .mpo .png .bmp .gif .tif .tiff .webp .avif .heic .heif .ppm .pgm .pbm .jp2".split()  # noqa: SIM905
)
# What shows through a transparent pixel.
BACKGROUND = (255, 255, 255)
MAX_MEGAPIXELS = 256
MAX_MEGABYTES = 1024
THUMBNAIL_SIDE = 12
# The key under which a 16-bit image's `info` has its highest value.
PEAK = "peak"

# Pillow would otherwise try every plugin, some of which run other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM", "JPEG2000")
_HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Phones take 200-megapixel photos, which Pillow's default refuses. It raises at twice this setting.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_MEGAPIXELS * 10**6)
warnings.filterwarnings("ignore", message=".*(Corrupt EXIF|Metadata Warning)", module="PIL")


class UnreadableImage(UnreadableFile):
    """An image that cannot be used."""


def is_image_name(name: str) -> bool:
    return name[name.rfind(".") :].lower() in EXTENSIONS


def read_image(path: Path, at_least: int | None = None, white_level: int | None = None) -> Image.Image:
    """Read the first frame of a file. With `at_least`, a JPEG may come smaller, but no side below that size."""
    return decode_image(read_image_bytes(path), path, at_least, white_level)


def read_image_bytes(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise UnreadableImage(path, "is a link to nothing" if path.is_symlink() else "is not a file")
        if path.stat().st_size > MAX_MEGABYTES * 2**20:
            raise UnreadableImage(path, f"is larger than the limit of {MAX_MEGABYTES} MB")
        return path.read_bytes()
    except OSError as error:
        raise UnreadableImage(path, f"cannot be read ({error.strerror})") from error


def decode_image(data: bytes, path: Path, at_least: int | None = None, white_level: int | None = None) -> Image.Image:
    if not data:
        raise UnreadableImage(path, "is unreadable: the file is empty")
    # Other libraries switch this on for the whole process, and it pads a cut file with grey.
    ImageFile.LOAD_TRUNCATED_IMAGES = False
    too_large = UnreadableImage(path, f"is larger than the limit of {MAX_MEGAPIXELS} megapixels")
    try:
        image = Image.open(io.BytesIO(data), formats=_formats())
        if image.width * image.height > MAX_MEGAPIXELS * 10**6:
            raise too_large
        if at_least is not None:
            image.draft(None, (at_least, at_least))
        image.load()
        return upright_rgb(image, path, white_level)
    except UnreadableImage:
        raise
    except Image.DecompressionBombError as error:
        raise too_large from error
    except UnidentifiedImageError as error:
        if data[8:12] in _HEIF_BRANDS and "HEIF" not in _formats():
            reason = f"is a HEIC photo, which needs a decoder: {install_hint('pillow-heif', 'heic')}"
        else:
            reason = "is unreadable: it is not an image"
        raise UnreadableImage(path, reason) from error
    except Exception as error:  # decoders fail in many ways on a damaged file
        raise UnreadableImage(path, f"is damaged: {first_line(error)}") from error


@functools.cache
def _formats() -> tuple[str, ...]:
    Image.init()
    try:
        import pillow_heif

        pillow_heif.register_heif_opener()
    except ImportError:
        pass
    return tuple(name for name in (*_FORMATS, "HEIF") if name in Image.OPEN)


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (OSError, SyntaxError, TypeError, ValueError):
        return 1  # viewers too show a photo with garbled metadata as it is stored


def upright_rgb(image: Image.Image, path: Path | str = "The image", white_level: int | None = None) -> Image.Image:
    """`white_level` is the value that is white in a greyscale image of more than 8 bits."""
    if (turn := _UPRIGHT.get(_orientation(image))) is not None:
        image = image.transpose(turn)
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image, dtype=np.float32)
        white = 1 if image.mode == "F" else 65535
        if not (values.min() >= 0 and values.max() <= (math.inf if white_level else white)):
            raise UnreadableImage(path, f"has pixel values outside 0 to {white}; save it with 8 or 16 bits a channel")
        image = Image.fromarray((values * (255 / (white_level or white))).round().clip(max=255).astype(np.uint8))
        image.info[PEAK] = 0 if white == 1 else int(values.max())
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, BACKGROUND), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def thumbnail(image: Image.Image) -> bytes:
    return image.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BILINEAR).tobytes()
