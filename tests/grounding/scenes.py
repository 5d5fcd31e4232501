"""Generated images and questions."""

import json

import numpy as np
from PIL import Image

SIZES = [(200, 120), (90, 180), (150, 150), (240, 170)]


def picture(size, seed=0):
    coarse = np.random.default_rng(seed).integers(256, size=(9, 9, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size)


def write_lines(path, records):
    lines = (record if isinstance(record, str) else json.dumps(record) for record in records)
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


def write_scenes(folder, images=8):
    """Two questions on each image. Those on one image are not next to each other."""
    folder.mkdir(exist_ok=True)
    records = []
    for label, question in (("cat", "Is there a cat in the image?"), ("Dog", "Can you see a dog?")):
        for index in range(images):
            width, height = size = SIZES[index % len(SIZES)]
            picture(size, index).save(folder / f"{index}.png")
            box = [0.4 * width, 0.35 * height, 0.2 * width, 0.15 * height]
            record = {"image": f"{index}.png", "question": question, "label": label, "bbox": box}
            records.append(record | {"modality": "CT" if index % 2 else "MRI"})
    write_lines(folder / "questions.jsonl", records)
    return records
