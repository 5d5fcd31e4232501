import functools
from contextlib import contextmanager

import pytest

import counterprobe
from counterprobe.grounding import Grounding
from counterprobe.grounding.model.vision_language import VisionLanguageModel
from counterprobe.grounding.settings import ModelSettings
from counterprobe.models.hub import locate_model
from counterprobe.runs.journal import Journal
from tests.grounding.scenes import write_scenes


@pytest.fixture(scope="session")
def load(tiny):
    @functools.cache
    def load(family, **options):
        settings = ModelSettings(**{"device": "cpu", "tiling": False} | options)
        return VisionLanguageModel(locate_model(tiny(family)), settings)

    return load


@pytest.fixture
def records(tmp_path):
    """Sixteen records, also written with their images to `tmp_path / "questions.jsonl"`."""
    return write_scenes(tmp_path)


@pytest.fixture
def go(tmp_path):
    """Run a study without drawing its figures, which takes most of a tiny run's time."""
    return lambda study, name="run", **options: counterprobe.run(
        study, tmp_path / name, report=False, **options
    )


@pytest.fixture
def interrupt(monkeypatch):
    """Inside this, a run stops as by Ctrl-C once so many results with these tables are stored."""

    @contextmanager
    def stopping(after, tables=("samples",)):
        append, stored = Journal.append, []

        def counting(journal, result):
            append(journal, result)
            stored.extend([result.key] * any(name in result.tables for name in tables))
            if len(stored) == after:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Journal, "append", counting)
            yield

    return stopping


@pytest.fixture
def play(go, monkeypatch):
    """Run a study on one of `tests.grounding.toy`'s models."""

    def play(toy, questions, name="run", **settings):
        monkeypatch.setattr("counterprobe.grounding.job.model_of", lambda _: toy)
        return go(Grounding(questions, "toy", previews=1, **settings), name)

    return play
