"""Made-up tables, charts and pages that share a layout, and copies of images."""

import io
from pathlib import Path

import matplotlib
from PIL import Image, ImageDraw, ImageFont

from runtime.seeds import random_stream

FONTS = ["DejaVuSans", "DejaVuSerif", "DejaVuSansMono", "STIXGeneral"]
WORDS = "the sales of our northern branch rose while costs fell and staff reported steady demand for spare parts"


def draw(kind, layout, numbers):
    """A "table", "chart" or "page" that shows 40 numbers. The layout's seed chooses type of 12 to 24 pixels."""
    random = random_stream("layout", layout)
    em = int(random.integers(12, 25))
    font = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf", f"{random.choice(FONTS)}.ttf"), em)
    ink, tint = (int(random.integers(0, 70)),) * 3, tuple(random.integers(120, 240, 3).tolist())
    pen = ImageDraw.Draw(image := Image.new("RGB", (40 * em, (52 if kind == "page" else 24) * em), "white"))
    pen.text((em, em // 2), " ".join(random.choice(WORDS.split(), 4)), ink, font)
    for i, number in enumerate(numbers):
        if kind == "table":
            x, y = (2 + i % 4 * 9) * em, (3 + i // 4 * 2) * em
            pen.rectangle((x, y, x + 9 * em, y + 2 * em), tint if i < 4 else "white", "grey")
            pen.text((x + em, y + em // 2), str(number), ink, font)
        elif kind == "chart" and i < 10:
            x, y = (2 + 3.7 * i) * em, (22 - number / 55) * em
            pen.rectangle((x, y, x + 3 * em, 22 * em), tint)
            pen.text((x, y - 1.3 * em), str(number), ink, font)
        elif kind == "page":
            words = " ".join(random.choice(WORDS.split(), 7))
            pen.text((2 * em, (3 + 1.2 * i) * em), f"{words} {number}", ink, font)
    return image


def numbers(seed):
    return random_stream("numbers", seed).integers(100, 1000, 40).tolist()


def copied(image, scale=1.0, quality=None, resample=Image.Resampling.BICUBIC):
    image = image.resize((round(image.width * scale), round(image.height * scale)), resample)
    if quality:
        image.save(file := io.BytesIO(), "JPEG", quality=quality)
        return Image.open(file).convert("RGB")
    return image
