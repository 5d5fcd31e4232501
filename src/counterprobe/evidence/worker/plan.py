"""What the predictor is shown: a sample's features, and what its hidden rows hold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from counterprobe.arrays import Bools, Floats
from counterprobe.errors import InputError
from counterprobe.evidence.data.binning import Scaler, Track, bin_sample
from counterprobe.evidence.data.samples import Dataset, Sample
from counterprobe.evidence.settings import Evidence


@dataclass(frozen=True)
class Plan:
    """What a worker must know of the data, besides each sample."""

    study: Evidence
    """With the bins that the predictor takes, and with absolute paths."""
    data: Dataset
    """With one sample, on which the predictor is vetted. The others come one by one."""
    labelled_classes: int = 0
    has_intensities: bool = False
    videos: Path | None = None
    scalers: Mapping[str, Scaler] = field(default_factory=dict)
    means: Mapping[str, Floats] = field(default_factory=dict)
    """Each feature's mean as the predictor sees it. A built-in predictor needs none."""

    def inputs(self, tracks: Mapping[str, Track]) -> tuple[dict[str, Floats], dict[str, Bools]]:
        """A sample's features and visibility."""
        features = {}
        for name, track in tracks.items():
            features[name] = self.scalers.get(name, np.nan_to_num)(track.values)
            if self.study.fill != "zero" and self.means:
                # Zero is no more neutral for a missing value than for a hidden one.
                missing = np.isnan(track.values) & track.visible[:, None]
                np.copyto(features[name], self.means[name], where=missing)
        return features, {name: track.visible for name, track in tracks.items()}

    def fills(
        self, visible: Mapping[str, Bools], donors: Sequence[Sample]
    ) -> list[Mapping[str, Floats]]:
        """What hidden rows hold. A donor's rows are stretched over the sample's visible ones."""
        if self.study.fill == "zero" or not self.means:
            return []
        fills: list[Mapping[str, Floats]] = []
        for donor in donors:
            fill = dict(self.means)
            features, shown = self.inputs(bin_sample(donor, self.study.bins))
            for name, mask in visible.items():
                rows = features[name][shown[name]]
                if len(rows) and mask.any():
                    progress = (np.cumsum(mask) - 0.5).clip(0) / mask.sum()
                    fill[name] = rows[(progress * len(rows)).astype(int)]
            fills.append(fill)
        return fills or [self.means]


def scalers_and_means(
    data: Dataset, pool: Sequence[Sample], *, scale: bool
) -> tuple[dict[str, Scaler], dict[str, Floats]]:
    """Of the training rows. A modality that has none takes its means from `pool`."""
    train = [sample for sample in data.samples if sample.split_for_training == "train"]
    scalers, means = {}, {}
    for name, size in data.dimensions.items():
        streams = [sample.streams[name] for sample in train]
        if not any(stream.observed.any() for stream in streams):
            if scale:
                raise InputError(
                    f"{data.path}: --scale is fitted on the split train, and no sample of it has "
                    f"{name}. Add that split, or scale inside your predictor."
                )
            streams = [sample.streams[name] for sample in pool]
        if scale:
            scalers[name] = Scaler.fit(streams)
        totals, counts = np.zeros(size), np.zeros(size)
        for stream in streams:
            rows = stream.observed_rows()
            known = np.isfinite(rows)
            totals += (scalers[name](rows) if scale else rows).sum(0, dtype=float, where=known)
            counts += known.sum(axis=0)
        means[name] = totals / np.maximum(counts, 1)
    return scalers, means
