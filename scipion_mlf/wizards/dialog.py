"""A dialog whose figure is redrawn when a slider or menu changes."""

from __future__ import annotations

import tkinter as tk
from dataclasses import dataclass, field
from typing import Callable, Sequence

from matplotlib.backends.backend_tkagg import FigureCanvasTkAgg
from matplotlib.figure import Figure
from pyworkflow.gui.dialog import RESULT_CANCEL, RESULT_YES, Dialog

APPLY_OR_CANCEL = (("Apply", RESULT_YES), ("Cancel", RESULT_CANCEL))


@dataclass(frozen=True)
class Slider:
    """A slider that moves in steps of 1."""

    label: str
    initial: float
    minimum: float
    maximum: float


@dataclass(frozen=True)
class Preview:
    """The content of a wizard's dialog.

    Attributes
    ----------
    draw_figure
        Called with an empty figure, then the values of the sliders and menus, in order.
    sliders, menus
        The controls, by the name of the form parameter that each sets. A menu starts at its
        first item.
    """

    title: str
    message: str
    draw_figure: Callable[..., None] | None = None
    sliders: dict[str, Slider] = field(default_factory=dict)
    menus: dict[str, Sequence[str]] = field(default_factory=dict)


class PreviewDialog(Dialog):
    """A modal dialog. After it closes, `values` maps form parameter names to their new text."""

    def __init__(self, parent: tk.Misc, preview: Preview) -> None:
        self.preview = preview
        self.figure = Figure(figsize=(8.4, 3.6))
        self.variables: dict[str, tk.Variable] = {}
        self.values: dict[str, str] = {}
        has_controls = preview.sliders or preview.menus
        buttons = APPLY_OR_CANCEL if has_controls else [("Close", RESULT_CANCEL)]
        super().__init__(parent, preview.title, buttons=buttons, default=buttons[0][0])

    def body(self, frame: tk.Frame) -> None:
        message = tk.Label(frame, text=self.preview.message, wraplength=820, justify="left")
        message.pack(anchor="w", pady=6)
        if not self.preview.draw_figure:
            return
        self._canvas = FigureCanvasTkAgg(self.figure, frame)
        self._canvas.get_tk_widget().pack(fill="both", expand=True)
        for name, slider in self.preview.sliders.items():
            self.variables[name] = number = tk.DoubleVar(self, slider.initial)
            scale = tk.Scale(frame, from_=slider.minimum, to=slider.maximum, variable=number)
            scale.config(label=slider.label, orient="horizontal")
            scale.pack(side="left", fill="x", expand=True)
        for name, items in self.preview.menus.items():
            self.variables[name] = selection = tk.StringVar(self, items[0])
            tk.OptionMenu(frame, selection, *items).pack(pady=6)
        for variable in self.variables.values():
            variable.trace_add("write", self._update_preview)
        self._update_preview()

    def _update_preview(self, *_: object) -> None:
        values = {name: variable.get() for name, variable in self.variables.items()}
        self.values = {name: v if isinstance(v, str) else f"{v:g}" for name, v in values.items()}
        self.figure.clear()
        assert self.preview.draw_figure
        self.preview.draw_figure(self.figure, *values.values())
        self._canvas.draw_idle()
