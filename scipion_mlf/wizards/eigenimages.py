"""The dialog that selects eigenimages."""

from __future__ import annotations

import tkinter as tk
from typing import Collection

from pyworkflow.gui.dialog import Dialog

from ..errors import InputError
from ..io.results import read_classical_results
from ..io.run_report import read_report
from ..objects import MlfCoordinates
from ..report.thumbnails import quantize_signed_image
from ..viewers.windows import create_image_toggle
from .dialog import APPLY_OR_CANCEL

_COLUMN_COUNT = 10
_TILE_SIZE_PIXELS = 88
_MAX_EIGENIMAGES = 60


class EigenimagesDialog(Dialog):
    """A modal dialog. After it closes, `selected_numbers` holds eigenimage numbers, from 1.

    An empty `initial_numbers` selects all eigenimages, as it does in the form.
    """

    def __init__(
        self, parent: tk.Misc, source: MlfCoordinates | None, initial_numbers: Collection[int]
    ) -> None:
        report = read_report(source.getDirectory()) if source else {}
        if not source or "shares" not in report:
            raise InputError(
                "To display eigenimages, select the coordinates of a finished MSA as input."
            )
        images = read_classical_results(source.getDirectory(), report).eigenimages[
            :_MAX_EIGENIMAGES
        ]
        self._tiles = list(zip(images, report["shares"]))
        self._initial_numbers = initial_numbers or range(1, len(images) + 1)
        self.is_selected: dict[int, tk.BooleanVar] = {}
        self.selected_numbers: list[int] = []
        self.msg = "Click an eigenimage to select (blue) or deselect it."
        super().__init__(parent, "Eigenimages", buttons=APPLY_OR_CANCEL, default="Apply")

    def body(self, frame: tk.Frame) -> None:
        tk.Label(frame, text=self.msg).grid(row=0, columnspan=_COLUMN_COUNT, sticky="w", pady=6)
        for number, (image, variance_ratio) in enumerate(self._tiles, 1):
            variable = tk.BooleanVar(self, number in self._initial_numbers)
            self.is_selected[number] = variable
            pixels = quantize_signed_image(image)
            caption = f"{number}: {variance_ratio:.1%}"
            button = create_image_toggle(frame, pixels, _TILE_SIZE_PIXELS, caption, variable)
            row, column = divmod(number - 1, _COLUMN_COUNT)
            button.grid(row=row + 1, column=column, padx=2, pady=2)

    def apply(self) -> None:
        self.selected_numbers = [n for n, variable in self.is_selected.items() if variable.get()]
