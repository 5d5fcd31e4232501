"""The first stage of a run with a probe that chooses on other images than it tests."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from counterprobe.errors import InputError, RunError
from counterprobe.grounding.data.screening import Assignment, Scene
from counterprobe.grounding.data.unusable import Unusable
from counterprobe.grounding.method.donors import Loaded
from counterprobe.grounding.method.halves import survey_table
from counterprobe.grounding.method.probe import Description
from counterprobe.grounding.method.runner import ImageRefused, Request
from counterprobe.grounding.method.trial_rows import Tables
from counterprobe.grounding.worker import Block, Worker
from counterprobe.grounding.worker.plan import Asker, Plan
from counterprobe.inputs.user_code import describe_failure
from counterprobe.runs import Result


class _Survey(Plan):
    """Asks each probe for its survey, in place of its trials."""

    def __init__(self, asker: Asker, own: Loaded, assignment: Assignment, block: Block) -> None:
        self.tables: Tables = {}
        super().__init__(asker, own, assignment, (), block.places)

    def _add(self, probe: Any, described: Description) -> None:
        try:
            if described.surveys and (values := probe.survey(self._sample(probe, described))):
                self.tables[probe.name] = survey_table(self.scene.cluster, values)
        except (Unusable, InputError, RunError, ImageRefused):
            raise
        # The user's code can fail in any way.
        except Exception as error:
            problem = f"has a survey that raised {describe_failure(error)}"
            raise self.failure(probe.name, problem) from error


class Surveyor(Worker):
    def _rehearsals(self, scenes: Iterable[Scene]) -> Iterator[list[Request]]:
        for scene, image in self._loaded(scenes):
            alone = replace(scene, samples=scene.samples[:1]), image
            survey = _Survey(self._asker, alone, scene.samples[0], Block(()))
            if survey.wanted:
                yield [*survey.rehearsal(), *self._asker.ahead.requests]

    def _examine(self, block: Block) -> Iterator[Result]:
        for scene in block.scenes:
            # An image that cannot be loaded is counted in the next stage.
            own = next(self._loaded([scene]), None)
            for assignment in scene.samples:
                survey = own and _Survey(self._asker, own, assignment, block)
                found = (survey.tables, survey.skips) if survey else ({}, [])
                yield Result(assignment.question.sample, *found)
