"""Generated clips of a shape that moves over a still background."""

import av
import numpy as np

from tests.grounding.toy import scene

COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0)}


def write_clip(path, seed, *, rightwards=True, colour="red", frames=12, quality=0):
    """A square crosses the picture, in a file of 12 frames a second."""
    path.parent.mkdir(parents=True, exist_ok=True)
    background = scene(seed).point(lambda level: level // 2)
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", 12, {"qp": str(quality)}, width=64, height=64)
        for left in np.linspace(0, 48, frames).astype(int)[:: 1 if rightwards else -1]:
            frame = background.copy()
            frame.paste(COLOURS[colour], (left, 24, left + 16, 40))
            file.mux(stream.encode(av.VideoFrame.from_image(frame)))
        file.mux(stream.encode())
    return path


def position(frame):
    """Of the square, across the picture. It is 0 where there is none."""
    columns = np.nonzero(np.asarray(frame).max(axis=2) > 200)[1]
    return columns.mean() if len(columns) else 0
