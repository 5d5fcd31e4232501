"""Series of given scores, for tests and calibration that need no model."""

import numpy as np
import pandas as pd

from counterprobe.grounding.method.probe import Description
from counterprobe.grounding.method.probes import BUILT_IN
from counterprobe.grounding.method.readouts import readout_named
from counterprobe.grounding.results.series import LABELS, Series


def series_of(probe, readout, scores, clusters, columns=None, **fields):
    """`scores` is units × variants × columns, and `columns` their labels."""
    units = pd.DataFrame({"cluster": np.asarray(clusters), "partner": np.nan, "right": True})
    labels = pd.DataFrame(columns, index=range(scores.shape[2])).reindex(columns=LABELS)
    about = Description.of(BUILT_IN[probe]()), readout_named(readout)
    return Series(*about, units.reset_index(names="sample"), labels, scores, **fields)


def curve(scores, clusters, probe="words", means=None, **recorded):
    readout = "attention" if probe == "attention" else "state"
    layers = {"layer": np.arange(scores.shape[2]) + 1}
    fields = {"means": means or {}, "recorded": {"dtype": "float32"} | recorded}
    return series_of(probe, readout, scores, clusters, layers, **fields)
