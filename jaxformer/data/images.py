"""From an image's file to the pixels that a model sees."""

import contextlib
import math
import warnings
from collections.abc import Iterator

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageEnhance, ImageOps

from jaxformer.core.errors import UserError
from jaxformer.data import media
from jaxformer.data.files import File
from jaxformer.data.modalities import AugmentConfig, Grid, ImageConfig, TiledImageConfig

MAX_PIXELS = 2**26
MAX_ASPECT = 200  # Beyond it, resizing the shorter side would pass the limit on pixels.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
_PAST_LIMIT = f"past the limit of {MAX_PIXELS:,} pixels. Scale it down."

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # Our own limit is lower.


@contextlib.contextmanager
def _opened(file: File) -> Iterator[Image.Image]:
    """Opens an image, reading only its header."""
    content = media.opened(file)
    try:
        with Image.open(content, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise UserError(f"{file.path} has {image.width:,} x {image.height:,} pixels, {_PAST_LIMIT}")
            if max(image.size) > MAX_ASPECT * min(image.size):
                raise UserError(f"{file.path} has a side that is past the limit of {MAX_ASPECT} times the other.")
            yield image
    except UserError:
        raise
    except Image.DecompressionBombError:
        raise UserError(f"{file.path} is {_PAST_LIMIT}") from None
    except Image.UnidentifiedImageError:
        raise UserError(f"{file.path} is damaged, or is in none of the formats {', '.join(FORMATS)}.") from None
    except Exception as error:  # Each decoder raises its own exception types.
        raise UserError(f"{file.path} is damaged ({error}). Replace or remove it.") from None


def read_image(file: File) -> Image.Image:
    """Upright, in 8-bit RGB, and on white where it is transparent."""
    with _opened(file) as image:
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255.
            if not image.mode.startswith("I;16") and (image.mode, image.format) != ("I", "PPM"):
                raise UserError(f"{file.path} has 32-bit values, whose range is not known. Save it with 8 or 16 bits.")
            image = Image.fromarray(np.round(np.asarray(image) / 257).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def shape_of(file: File) -> Grid:
    image = read_image(file)
    return image.height, image.width


def augmented(image: Image.Image, settings: AugmentConfig, rng: np.random.Generator) -> Image.Image:
    """Each augmentation has its own random draws, so turning one on does not change the others."""
    area, aspect, left, top, mirror, *changes = rng.random(8)
    if settings.crop < 1:
        area, aspect = settings.crop + (1 - settings.crop) * area, (4 / 3) ** (2 * aspect - 1)
        shares = (area * aspect) ** 0.5, (area / aspect) ** 0.5
        width, height = (max(round(side * min(share, 1)), 1) for side, share in zip(image.size, shares, strict=True))
        x, y = int(left * (image.width - width + 1)), int(top * (image.height - height + 1))
        image = image.crop((x, y, x + width, y + height))
    if settings.flip and mirror < 0.5:
        image = ImageOps.mirror(image)
    kinds = ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color
    for kind, change in zip(kinds, changes, strict=True) if settings.jitter else ():
        image = kind(image).enhance(1 + settings.jitter * (2 * change - 1))
    return image


def pixels_of(image: Image.Image, settings: ImageConfig) -> UInt8[np.ndarray, "height width 3"]:
    height, width = settings.shape
    if settings.centre is None:
        return np.asarray(_resized(image, settings.shape, settings))
    # The side that limits the crop gets its size, and the other follows.
    side, actual = max((height, image.height), (width, image.width), key=lambda pair: pair[0] / pair[1])
    rows, columns = (round(side / settings.centre) * each // actual for each in (image.height, image.width))
    top, left = (rows - height) // 2, (columns - width) // 2
    return np.asarray(_resized(image, (rows, columns), settings).crop((left, top, left + width, top + height)))


def tile_grid(shape: Grid, settings: TiledImageConfig) -> Grid:
    """(0, 0) if an image of this shape is only shown whole."""
    if settings.most_tiles == 1:
        return 0, 0
    height, width = _at_longest_edge(shape, settings)
    longer = math.ceil(max(height, width) / settings.image_size)
    shorter = _shorter_side((height, width), longer * settings.image_size)
    count = max(math.ceil(shorter / settings.image_size), 1)
    return (count, longer) if width >= height else (longer, count)


def tiles_of(image: Image.Image, settings: TiledImageConfig, grid: Grid) -> UInt8[np.ndarray, "tiles height width 3"]:
    """The tiles row by row, and then the whole image. Each resizing starts from the last, as Idefics3's does."""
    size, (rows, columns) = settings.image_size, grid
    if settings.longest_edge:
        image = _resized(image, _at_longest_edge((image.height, image.width), settings), settings)
    if not rows:
        return pixels_of(image, settings)[None]
    image = _resized(image, (rows * size, columns * size), settings)
    tiles = np.asarray(image).reshape(rows, size, columns, size, 3).swapaxes(1, 2).reshape(-1, size, size, 3)
    return np.concatenate([tiles, pixels_of(image, settings)[None]])


def _at_longest_edge(shape: Grid, settings: TiledImageConfig) -> Grid:
    longer = settings.longest_edge or max(shape)
    shorter = _shorter_side(shape, longer)
    shorter = max(shorter + shorter % 2, 1)
    return (shorter, longer) if shape[1] >= shape[0] else (longer, shorter)


def _shorter_side(shape: Grid, longer: int) -> int:
    aspect = shape[1] / shape[0]
    return int(longer / aspect if aspect >= 1 else longer * aspect)


def _resized(image: Image.Image, shape: Grid, settings: ImageConfig) -> Image.Image:
    return image.resize(shape[::-1], Image.Resampling[settings.filter.upper()])
