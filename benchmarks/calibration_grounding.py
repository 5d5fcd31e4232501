"""False positives, coverage and power of the grounding findings, from a real model's scores.

    python -m benchmarks.calibration_grounding RUN [--draws 200] [--images 8 24] [--findings ...]

RUN is a finished run. Each draw is a whole study of its images (for donors, of its blocks), drawn
with replacement, so the true effect is the run's own. "A quarter" keeps that effect's spread and
a quarter of its size, and "at the margin" moves it to the margin in every column.

With nothing to find, one of each question's controls becomes its target. Where most have one,
the two change places at random in each image. For donors, a block's images are dealt anew.
"""

import argparse
from collections import Counter

import numpy as np

import counterprobe
from counterprobe.grounding.method.probes import stored_probes
from counterprobe.grounding.results.effects import margin_of
from counterprobe.grounding.results.stored import stored_samples, stored_series
from counterprobe.stats import contrast, random_stream
from counterprobe.stats.donors import donor_contrast

RESAMPLES = 399


class Design:
    """A series as differences, which for ratios are those of the logarithms."""

    def __init__(self, series):
        series = series.of_units(series.is_scored.all(axis=1))
        self.values, self.shown, margin = series.values * 1.0, series.donors, margin_of(series)
        if series.is_ratio:
            self.values, margin = np.log(np.maximum(self.values, series.floor)), np.log1p(margin)
        self.options = {"margin": margin, "largest": series.readout.largest}
        names = series.units["cluster"] if self.shown is None else self.shown.max(axis=1)
        self.groups = list(series.units.groupby(names).indices.values())
        self.per_group = 1 if self.shown is None else self.shown.shape[1]
        self.truth = (self.values[:, 0] - np.nanmean(self.values[:, 1:], axis=1)).mean(axis=0)

    def drawn(self, images, rng):
        """The values, and each unit's cluster or, for donors, the images that it was shown."""
        picks = rng.integers(len(self.groups), size=-(-images // self.per_group))
        rows = np.concatenate([self.groups[pick] for pick in picks])
        labels = np.repeat(np.arange(len(picks)), [len(self.groups[pick]) for pick in picks])
        if self.shown is not None:
            labels = np.char.add(np.char.mod("%d:", labels)[:, None], self.shown[rows].astype(str))
        return self.values[rows], labels

    def test(self, values, labels):
        options = self.options | {"resamples": RESAMPLES}
        if self.shown is not None:
            return donor_contrast(values[..., 0], labels, **options)
        return contrast(values[:, 0], values[:, 1:], clusters=labels, scale="linear", **options)

    def null(self, values, labels, rng):
        if self.shown is not None:
            names = np.unique(labels[:, 0]).reshape(-1, self.per_group)
            dealt = dict(zip(names.ravel(), rng.permuted(names, axis=1).ravel(), strict=True))
            order = np.argsort(labels != [[dealt[name]] for name in labels[:, 0]], axis=1)
            labels = np.take_along_axis(labels, order, axis=1)
        elif np.median((~np.isnan(values[:, 1:, 0])).sum(axis=1)) < 2:
            present_first = np.argsort(np.isnan(values[..., :1]), axis=1, kind="stable")
            values = np.take_along_axis(values, present_first[:, :2], axis=1)
            order = np.argsort(rng.random((labels.max() + 1, 2)), axis=1)[labels]
        else:
            # Absent draws stay last.
            absent = np.isnan(values[:, 1:, 0])
            order = 1 + np.argsort(rng.random(absent.shape) + absent, axis=1)
        return np.take_along_axis(values, order[..., None], axis=1), labels


def shifted(values, by):
    return np.concatenate([values[:, :1] + by, values[:, 1:]], axis=1)


def rates(design, name, images, draws):
    made, truth = Counter(), design.truth
    for draw in range(draws):
        rng = random_stream(0, name, images, draw)
        values, labels = design.drawn(images, rng)
        if images > 72:
            found = design.test(shifted(values, design.options["margin"] - truth), labels)
            made["negligible at the margin"] += set(found.verdict) == {"negligible"}
            continue
        null, dealt = design.null(values, labels, rng)
        made["false positives"] += design.test(null, dealt).p.min() <= 0.05
        found = design.test(values, labels)
        made["coverage"] += ((found.low <= truth) & (truth <= found.high)).all()
        made["power"] += "above" in found.verdict
        if name != "image_accuracy":
            made["at a quarter"] += (
                "above" in design.test(shifted(values, -0.75 * truth), labels).verdict
            )
    return ", ".join(f"{key} {total / draws:.1%}" for key, total in made.items())


def findings_of(run):
    samples = stored_samples(run)
    for probe in stored_probes(run):
        for series in stored_series(run, probe, samples):
            if series.donors is not None:
                yield "image_accuracy", series.of_right_answers(run.settings["margin"])
            if series.finding and series.is_scored.any():
                yield series.finding, series
                for kind in series.kinds:
                    yield f"{series.finding}_{kind}", series.of_kind(kind)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=counterprobe.Run)
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument(
        "--images", type=int, nargs="+", default=[8, 24], help="over 72: the margin"
    )
    parser.add_argument("--findings", nargs="+")
    options = parser.parse_args()
    for name, series in findings_of(options.run):
        if name in (options.findings or [name]):
            design = Design(series)
            for images in options.images:
                line = rates(design, name, images, options.draws)
                effect = design.truth.max()
                print(f"{name} ({effect:.2f}), {images} images: {line}", flush=True)


if __name__ == "__main__":
    main()
