"""Reading and screening an input, as a study does before it loads a model."""

import base64
import io

from counterprobe.grounding.data.benchmark import read_benchmark
from counterprobe.grounding.data.screening import screen


def read(source, **options):
    return read_benchmark(source, **options).questions


def screened(source, *needs, images=None, donors_by=None, **options):
    _, questions, warnings = read_benchmark(source, images=images, **options)
    asked = {"needs": {"probe": set(needs)}, "by": None, "donors_by": donors_by, "previews": 0}
    result = screen(source, questions, images, **asked)
    # Most of these small inputs have no answers, or a single class.
    usual = ("No answer column", "no counterpart")
    result.warnings[:0] = [text for text in warnings if not any(part in text for part in usual)]
    return result


def usable(result):
    """Each usable question with its scene, in the order of the records."""
    pairs = [
        (sample.question, scene)
        for scene in result.scenes
        for sample in scene.samples
        if sample.probes
    ]
    return sorted(pairs, key=lambda pair: pair[0].sample)


def reasons(result):
    return [skip.reason for skip in result.skips]


def encoded(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def as_base64(image, kind="PNG"):
    return base64.b64encode(encoded(image, kind)).decode()
