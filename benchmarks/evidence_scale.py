"""Memory and the report as a run grows, on generated data with a video for every sample.

    python benchmarks/evidence_scale.py VIDEO.mp4 FOLDER

Memory is the process's, as sampled while the predictor explains, and so includes the data. With
the FOLDER of a finished run, only the report is measured.
"""

import os
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from playwright.sync_api import sync_playwright

import counterprobe
from counterprobe.evidence import Evidence

SAMPLES = 1000
BINS = 50
MODALITIES = ("text", "audio", "vision")


def write_data(folder, video):
    rng = np.random.default_rng(0)
    (folder / "videos").mkdir(parents=True)
    for index in range(SAMPLES):
        (folder / f"videos/{index}.mp4").symlink_to(video.resolve())
    np.savez(
        folder / "data.npz",
        classification_labels=rng.integers(3, size=SAMPLES),
        raw_text=[" ".join(f"word{n}" for n in range(BINS))] * SAMPLES,
        **{name: rng.normal(size=(SAMPLES, BINS, 4)).astype(np.float32) for name in MODALITIES},
    )


def seconds_to_open(report):
    """In a browser that has just started."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        start = time.perf_counter()
        page.goto(report.as_uri())
        page.get_by_text(f"{SAMPLES} shown").wait_for()
        return time.perf_counter() - start


def main():
    process, resident = psutil.Process(), []

    def predict(features, visible):
        resident.append(process.memory_info().rss / 1e6)
        total = torch.stack([rows.sum(dim=1) for rows in features.values()]).sum(dim=0) / 10
        return {"logits": total[:, :3], "intensity": total[:, 3]}

    video, folder = map(Path, sys.argv[1:])
    if not (report := folder / "run/report.html").exists():
        write_data(folder, video)
        study = Evidence(folder / "data.npz", predict, videos=folder / "videos")
        counterprobe.run(study, report.parent)
        for done in (100, 500, SAMPLES):
            peak = max(resident[: len(resident) * done // SAMPLES])
            print(f"peak memory over the first {done:,} samples: {peak:.0f} MB")
    size = report.stat().st_size / 1e6
    seconds = ", ".join(f"{seconds_to_open(report):.1f}" for _ in range(5))
    print(f"report: {size:.1f} MB, open in {seconds} s; load average {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
