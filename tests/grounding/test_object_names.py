"""Names whose class depends on the words around them."""

import pytest

from counterprobe.grounding.data.object_names import ObjectNames

CLASSES = ["bear", "teddy bear", "bicycle", "motorcycle", "bowl", "toilet", "dog", "hot dog"]
CLASSES += ["sports ball", "person"]


@pytest.mark.parametrize(
    ("text", "objects"),
    [
        ("A teddy, which seems to be a big, white bear. The bear sits.", ["teddy bear"] * 3),
        ("A teddy bear beside a brown bear. The bear sits.", ["teddy bear", "bear", "bear"]),
        ("A moped. The bike hits a bike.", ["motorcycle", "motorcycle", "bicycle"]),
        ("The bike, and the bowl.", ["bicycle", "bowl"]),
        ("A toilet with a bowl. A hot dog, for the dog.", ["toilet", "toilet", "hot dog", "dog"]),
        ("At a baseball game he has a baseball in his hand. Pedestrian traffic.", ["sports ball"]),
    ],
)
def test_a_short_name_may_stand_for_what_came_before(text, objects):
    assert [found.object for found in ObjectNames(CLASSES).find(text)] == objects
