import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch

import spenlib as sl
from spenlib import plots


def test_a_panel_shows_the_minimum_where_it_is_in_the_users_units():
    plt.switch_backend("agg")
    centres = torch.tensor([[120.0, 170.0], [160.0, 130.0]])
    model = sl.RandomizedSPEN(
        lambda x, y: (y - x[:, None]).square().sum(-1),
        sl.UniformStarts(30, 2, region=sl.Box(100, 200)),
        sl.LineSearch(),
    ).eval()
    plots.energy_panels({"bowl": model}, centres, centres, trajectories=True)
    for panel, centre in zip(plt.gcf().axes, centres.tolist(), strict=False):
        (image,) = panel.images
        left, right, bottom, top = image.get_extent()
        row, column = np.divmod(image.get_array().argmin(), 100)
        found = left + (right - left) * column / 100, bottom + (top - bottom) * row / 100
        assert found == pytest.approx(centre, abs=1.5)
    plt.close()
