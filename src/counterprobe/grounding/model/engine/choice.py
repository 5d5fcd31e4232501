"""The fast engine is used only once it has matched the plain one, on this model."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from counterprobe.errors import printable
from counterprobe.grounding.method.runner import Reading
from counterprobe.grounding.model.engine.fast import FastEngine
from counterprobe.grounding.model.engine.passes import Engine, NoAttention, Pass, compare
from counterprobe.grounding.model.engine.plain import PlainEngine
from counterprobe.grounding.model.vision_language import VisionLanguageModel
from counterprobe.models.devices import is_out_of_memory

_log = logging.getLogger("counterprobe")


class Choice(NamedTuple):
    engine: Engine
    facts: dict[str, Any]
    """Which one it is and why, for the manifest."""


def choose_engine(
    model: VisionLanguageModel,
    passes: Sequence[Pass],
    plain: Sequence[Reading],
    batch_size: int | None = None,
) -> Choice | None:
    """By the `plain` engine's readings of these passes. `None` if memory ran out before it knew."""
    fast = FastEngine(model, batch_size)
    try:
        agreement = compare(fast.read(passes), plain, model.precision)
        fault = agreement.fault
    except NoAttention as error:
        fault = str(error)
    # An unknown architecture can fail in any way, and the plain engine still serves it.
    except Exception as error:
        if is_out_of_memory(error):
            return None
        fault = f"it raised {type(error).__name__}: {error}"[:300]
    if fault is None:
        return Choice(fast, {"engine": "fast", "engine_gap": agreement.by_layer})
    _log.warning(
        "The fast engine does not match the plain one (%s). Using plain.", printable(fault)
    )
    return Choice(PlainEngine(model), {"engine": "plain", "engine_fault": fault})
