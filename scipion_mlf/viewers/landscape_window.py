"""A Tk window in which regions drawn on a landscape select particles."""

from __future__ import annotations

import tkinter as tk
from typing import Any, Callable

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Polygon
from matplotlib.path import Path
from matplotlib.widgets import LassoSelector, SpanSelector

from ..algorithms.backend.kernels import Array
from .windows import FigureWindow

_REGION_STYLE: dict[str, Any] = {"color": "C2", "alpha": 0.3}


class LandscapeWindow(FigureWindow):
    """The `figure` of a landscape chart, for particles at `positions` (N, 1 or 2).

    Each drag adds a region: an interval of a curve, or an outline on a surface. `create_subset`
    takes the boolean selection (N,) and returns a status message.
    """

    def __init__(
        self,
        parent: tk.Misc,
        title: str,
        figure: Figure,
        positions: Array,
        create_subset: Callable[[Array], str],
    ) -> None:
        super().__init__(parent, title, figure)
        self._axes, self._positions = figure.axes[0], positions
        self._patches: list[Any] = []
        self.is_selected = np.zeros(len(positions), bool)
        # A selector stops working once nothing refers to it.
        self._selector = (
            SpanSelector(self._axes, self._add_interval, "horizontal", useblit=True)
            if positions.shape[1] == 1
            else LassoSelector(self._axes, self._add_outline)
        )
        controls = tk.Frame(self.toolbar)
        controls.pack(fill="x")
        tk.Button(controls, text="Clear", command=self._clear_regions).pack(side="left")
        self.subset_button = tk.Button(
            controls,
            text="Create subset from region",
            command=lambda: self._status.config(text=create_subset(self.is_selected)),
        )
        self.subset_button.pack(side="left")
        self._status = tk.Label(controls)
        self._status.pack(side="left", padx=8)
        self._show_selection()

    def _add_interval(self, start: float, stop: float) -> None:
        self._patches.append(self._axes.axvspan(start, stop, **_REGION_STYLE))
        self.is_selected |= (start <= self._positions[:, 0]) & (self._positions[:, 0] <= stop)
        self._show_selection()

    def _add_outline(self, vertices: list[tuple[float, float]]) -> None:
        if len(vertices) > 2:
            self._patches.append(self._axes.add_patch(Polygon(vertices, **_REGION_STYLE)))
            self.is_selected |= Path(vertices).contains_points(self._positions)
            self._show_selection()

    def _clear_regions(self) -> None:
        while self._patches:
            self._patches.pop().remove()
        self.is_selected[:] = False
        self._show_selection()

    def _show_selection(self) -> None:
        count = int(self.is_selected.sum())
        text = f"{count} of {len(self.is_selected)} particles; drag to add a region."
        self._status.config(text=text)
        self.subset_button.config(state="normal" if count else "disabled")
        self.figure.canvas.draw_idle()
