"""A model that runs in this process, as a study knows it before torch is imported."""

import gc
import uuid
from collections.abc import Iterator, Set
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from counterprobe.grounding.method.runner import EVERYTHING, Identity, Model, Runner
from counterprobe.grounding.settings import Grounding
from counterprobe.inputs.digests import object_digest
from counterprobe.models.hub import ModelSource, locate_model

if TYPE_CHECKING:
    from counterprobe.grounding.model.vision_language import VisionLanguageModel

_sharing = ContextVar("sharing", default="")
_loaded: "dict[str, VisionLanguageModel]" = {}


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

    abilities = EVERYTHING

    def identify(self, settings: Grounding) -> Identity:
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
        from counterprobe.grounding.model.network import family_of

        family_of(self.source, settings, settings.processor).require_support(needs)

    def open(self, settings: Grounding) -> Runner:
        from counterprobe.grounding.model.runner import LocalRunner
        from counterprobe.grounding.model.vision_language import VisionLanguageModel

        model = _loaded.get(self.shared_as)
        if model is None or settings.dtype not in ("auto", model.dtype):
            if _loaded:
                # The earlier model makes way.
                del model
                _loaded.clear()
                gc.collect()
            model = VisionLanguageModel(self.source, settings, settings.processor)
        if self.shared_as:
            _loaded[self.shared_as] = model
        borrowed = None if isinstance(self.source, ModelSource) else self.source
        return LocalRunner(model, settings.engine, settings.batch_size, borrowed)
