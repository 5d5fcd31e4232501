import pytest

import counterprobe
from counterprobe.evidence import Evidence, train
from counterprobe.evidence.demo import generate


@pytest.fixture(scope="session")
def planted(tmp_path_factory):
    """Generated data in which one span of one modality carries each label."""
    path = tmp_path_factory.mktemp("planted") / "generated.npz"
    generate(path, {"train": 256, "valid": 32, "test": 36})
    return path


@pytest.fixture(scope="session")
def checkpoints(planted):
    return {
        model: train(
            planted, planted.parent / model, model=model, bins=20, epochs=9, progress=False
        )
        for model in ("early-concat", "mofe")
    }


@pytest.fixture(scope="session")
def runs(planted, checkpoints):
    return {
        model: counterprobe.run(
            Evidence(planted, checkpoint), planted.parent / f"run-{model}", report=False
        )
        for model, checkpoint in checkpoints.items()
    }


@pytest.fixture
def without_report(monkeypatch):
    """Figures take most of a small run's time."""
    monkeypatch.setattr(counterprobe.Run, "report", lambda self: None)


@pytest.fixture(scope="session")
def encoders(tmp_path_factory):
    from tests.evidence.recordings import tiny_models

    return tiny_models(tmp_path_factory.mktemp("encoders"))
