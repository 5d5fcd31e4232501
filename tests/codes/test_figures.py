import numpy as np
import pandas as pd
import pytest

from counterprobe.codes.report.figures import curve_figure
from counterprobe.codes.report.logos import letter_heights


def test_a_logo_shows_information_less_the_small_sample_bias():
    tally = pd.DataFrame([[100, 0, 0, 0], [50, 50, 0, 0], [25] * 4, [1, 0, 0, 0], [0] * 4])
    bias = 3 / (2 * np.log(2) * 100)
    assert letter_heights(tally).sum(axis=1).tolist() == pytest.approx(
        [2 - bias, 1 - bias, 0, 0, 0]
    )


def test_no_bar_is_drawn_where_there_is_no_test():
    sweep = pd.DataFrame({"vocabulary": [2, 4], "low": [0.1, -np.inf], "high": [0.3, np.inf]})
    sweep = sweep.assign(value=0.3, control=0.1, effect=0.2)
    bounded, unbounded = curve_figure(sweep, "3-mer accuracy").axes[0].collections[0].get_segments()
    assert (100 * bounded[:, 1]).tolist() == pytest.approx([20, 40])
    assert not len(unbounded)
