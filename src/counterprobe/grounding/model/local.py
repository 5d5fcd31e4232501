"""A model that runs in this process, as a study knows it before torch is imported."""

from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from counterprobe.grounding.method.edits import InnerEdit
from counterprobe.grounding.method.runner import Abilities, Identity, Model, Runner, Signal
from counterprobe.grounding.settings import Grounding
from counterprobe.inputs.digests import object_digest
from counterprobe.models.hub import locate_model

EVERYTHING = Abilities(
    "a local model", {edit.__name__ for edit in get_args(InnerEdit)}, set(get_args(Signal))
)


@dataclass
class LocalModel(Model):
    source: Any
    """A name, a folder or a loaded model. `identify` pins a name or folder to one version."""

    @property
    def abilities(self) -> Abilities:
        return EVERYTHING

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
        from counterprobe.grounding.model.vision_language import require_support

        require_support(self.source, settings, needs, settings.processor)

    def open(self, settings: Grounding) -> Runner:
        from counterprobe.grounding.model.runner import LocalRunner

        return LocalRunner(self.source, settings, self.abilities)
