"""The CPU time of the search for copies among 20,000 generated pictures, of which 60 are copies."""

import io
import time

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from counterprobe.grounding.data.copies import Thumbnail, find_copies
from counterprobe.grounding.data.embedded import ImageStore
from counterprobe.grounding.data.images import Header

PICTURES, COPIES = 20_000, 60


def picture(number: int) -> Image.Image:
    seed = number % (PICTURES - COPIES)
    values = np.random.default_rng(seed).integers(256, size=(6, 6, 3), dtype=np.uint8)
    image = Image.fromarray(values).resize((56, 56), Image.Resampling.BICUBIC)
    changed = ImageOps.mirror(image), ImageOps.crop(image, 2), image.convert("L")
    return image if seed == number else ImageEnhance.Brightness(changed[number % 3]).enhance(0.8)


def main() -> None:
    store, thumbnails = ImageStore(), []
    for image in map(picture, range(PICTURES)):
        image.save(content := io.BytesIO(), "JPEG", quality=90)
        thumbnails.append(Thumbnail.of(store.take(content), Header(image.size, 1, "JPEG"), image))
    find_copies(thumbnails[:10])
    for count in (PICTURES // 10, PICTURES):
        start = time.process_time()
        copies = count - len(set(find_copies(thumbnails[:count])))
        print(f"{count:,} pictures: {time.process_time() - start:.2f} s, {copies} copies")


if __name__ == "__main__":
    main()
