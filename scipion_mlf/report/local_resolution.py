"""Slices of local resolution maps, for Scipion's viewer."""

from __future__ import annotations

from typing import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from ..algorithms.backend.kernels import Array

_COLOR_QUANTILES = (0.02, 0.98)


def plot_local_resolution(maps: Mapping[str, Sequence[Array]], pixel_size: float) -> Figure:
    """Show three slices of each centred (local resolution in Å, mask), keyed by its caption.

    The slices pass through the mask's largest sections, and share one colour scale.
    """
    values = np.concatenate([volume[mask >= mask.max() / 2] for volume, mask in maps.values()])
    minimum, maximum = np.quantile(values, _COLOR_QUANTILES)
    figure = Figure(figsize=(10, 0.3 + 2.8 * len(maps)), layout="constrained")
    grid = figure.subplots(len(maps), 3, squeeze=False)
    for row, (caption, (volume, mask)) in zip(grid, maps.items()):
        is_inside = mask >= mask.max() / 2
        for axis, axes in enumerate(row):
            index = np.moveaxis(is_inside, axis, 0).sum(axis=(1, 2)).argmax()
            section = np.where(is_inside.take(index, axis), volume.take(index, axis), np.nan)
            image = axes.imshow(section, "coolwarm", vmin=minimum, vmax=maximum, origin="lower")
            position = (index - len(volume) // 2) * pixel_size
            axes.set(title=f"{'zyx'[axis]} = {position:.0f} Å", xticks=[], yticks=[])
        row[0].set_ylabel(caption)
    figure.colorbar(image, ax=grid, label="Local resolution (Å)")
    return figure
