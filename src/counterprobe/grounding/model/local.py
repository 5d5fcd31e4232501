"""A model that runs in this process, as a study knows it before torch is imported."""

import copy
import gc
import uuid
from collections.abc import Iterator, Set
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from counterprobe.grounding.method.edits import InnerEdit
from counterprobe.grounding.method.runner import Abilities, Identity, Model, Runner, Signal
from counterprobe.grounding.settings import Grounding
from counterprobe.inputs.digests import object_digest

EVERYTHING = Abilities(
    "a local model", {edit.__name__ for edit in get_args(InnerEdit)}, set(get_args(Signal))
)

_sharing = ContextVar("sharing", default="")
_loaded: dict[str, Runner] = {}


@contextmanager
def loading_once() -> Iterator[None]:
    """The runs inside this are all of one model, which each process loads for the first only."""
    before = _sharing.set(uuid.uuid4().hex)
    try:
        yield
    finally:
        _sharing.reset(before)
        _loaded.clear()
        gc.collect()


@dataclass
class LocalModel(Model):
    source: Any
    """A name, a folder or a loaded model. `identify` pins a name or folder to one version."""
    shared_as: str = field(default_factory=_sharing.get)

    @property
    def abilities(self) -> Abilities:
        return EVERYTHING

    def identify(self, settings: Grounding) -> Identity:
        from counterprobe.models.hub import locate_model

        if not isinstance(settings.model, str | Path):
            from counterprobe.models.loading import loaded_source

            self.require(settings, set())
            digest = object_digest(self.source)
            return Identity(
                {"model": digest, "processor": object_digest(settings.processor)},
                {"model_name": loaded_source(self.source).name, "model_revision": digest},
            )
        self.source = source = locate_model(settings.model, settings.base_model)
        revision = source.revision or source.identity
        return Identity(
            {"model": source.identity},
            {"model_name": str(settings.model), "model_revision": revision},
            [Path(part.name) for part in (source, source.base) if part and part.local],
        )

    def require(self, settings: Grounding, needs: Set[str]) -> None:
        from counterprobe.grounding.model.vision_language import require_support

        require_support(self.source, settings, needs, settings.processor)

    def open(self, settings: Grounding) -> Runner:
        from counterprobe.grounding.model.runner import LocalRunner

        unused = _loaded.get(self.shared_as)
        if unused is None or settings.dtype not in ("auto", unused.facts["dtype"]):
            if _loaded:
                # The earlier model makes way.
                del unused
                _loaded.clear()
                gc.collect()
            unused = LocalRunner(self.source, settings, self.abilities)
        if self.shared_as:
            _loaded[self.shared_as] = unused
        # Each run checks the model on its own questions, as it would alone.
        runner = copy.copy(unused)
        runner.facts = dict(unused.facts)
        return runner
