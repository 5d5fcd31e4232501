"""A real scheduler with two worker processes on loopback."""

import os
import signal
import threading
import time

import pandas as pd
import pytest
from distributed import Client, LocalCluster

import counterprobe
from counterprobe import InputError
from counterprobe.codes import Codes, Training
from counterprobe.evidence import Evidence
from counterprobe.grounding import Grounding
from tests.grounding.test_probes import RegionToLabel
from tests.runs.kills import commands


@pytest.fixture(scope="module")
def studies(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    commands(folder, tiny("smolvlm"))
    saved = {"embeddings": folder / "x.npz", "training": Training(steps=40)}
    return {
        "grounding": Grounding(
            folder / "questions.jsonl", tiny("smolvlm"), probes=["regions"], tiling=False
        ),
        "own probe": Grounding(
            folder / "questions.jsonl",
            tiny("smolvlm"),
            probes=["image", RegionToLabel()],
            controls=2,
            tiling=False,
        ),
        "codes": Codes(folder / "rna.jsonl", **saved, folds=2, k=2),
        "evidence": Evidence(folder / "clips.npz", folder / "checkpoint", split="test"),
    }


@pytest.fixture(scope="module")
def client():
    local = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(host="127.0.0.1", **local) as cluster, Client(cluster) as connected:
        yield connected


@pytest.fixture
def same_as_alone(studies, tmp_path, monkeypatch):
    monkeypatch.setattr(counterprobe.Run, "report", lambda self: None)

    def compare(name, **where):
        spread = counterprobe.run(studies[name], tmp_path / "spread", **where)
        alone = counterprobe.run(studies[name], tmp_path / "alone")
        assert spread.tables == alone.tables
        for table in alone.tables:
            # Another thread count sums in another order.
            frames = spread.table(table), alone.table(table)
            pd.testing.assert_frame_equal(*frames, rtol=1e-3, atol=1e-5)

    return compare


@pytest.mark.parametrize("name", ["codes", "evidence", "own probe"])
def test_a_cluster_gives_the_same_tables(same_as_alone, client, name):
    same_as_alone(name, scheduler=client.scheduler.address)


def test_a_worker_killed_mid_run_loses_nothing(same_as_alone, client, tmp_path):
    victim = next(iter(client.run(os.getpid).values()))
    journal, stored_then = tmp_path / "spread" / "journal" / "samples.log", []

    def kill_at_the_first_result():
        while not journal.exists():
            time.sleep(0.002)
        os.kill(victim, signal.SIGKILL)
        stored_then.append((tmp_path / "spread" / "summary.json").exists())

    threading.Thread(target=kill_at_the_first_result, daemon=True).start()
    same_as_alone("grounding", scheduler=client)
    assert stored_then == [False]


def test_workers_and_a_scheduler_together_are_refused(studies, tmp_path):
    with pytest.raises(InputError, match="not both"):
        counterprobe.run(studies["codes"], tmp_path, workers=2, scheduler="tcp://127.0.0.1:1")
