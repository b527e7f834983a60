"""Tk windows that display classes or particles as tiles, with zoom and contrast controls."""

from __future__ import annotations

import tkinter as tk
from functools import partial
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

from ..algorithms.backend.kernels import Array
from ..report.thumbnails import GalleryTile
from .windows import ScrolledWindow, create_image_toggle, set_widget_image

_ROW_WIDTH_PIXELS = 900
_TILE_PADDING_PIXELS = 16
PAGE_SIZE = 48


class ParticlePages(NamedTuple):
    """`read_page` maps a slice of the particles to uint8 images and their captions."""

    particle_count: int
    read_page: Callable[[slice], tuple[Array, list[str]]]


class TileWindow(ScrolledWindow):
    """A grid of tiles, each a frame with an image, that reflows when `zoom` changes."""

    def __init__(self, parent: tk.Misc, title: str, tile_size: int) -> None:
        super().__init__(parent, title)
        self._tile_size = tile_size
        self.tiles: list[tuple[tk.Widget, Any, Array]] = []  # frame, image widget, uint8 pixels
        self.display_bar = tk.Frame(self.toolbar)
        self.display_bar.pack(side="bottom", fill="x", pady=3)
        self.zoom, self.contrast = tk.DoubleVar(self, 1), tk.DoubleVar(self, 1)
        for label, variable in ("Zoom", self.zoom), ("Contrast", self.contrast):
            tk.Label(self.display_bar, text=label).pack(side="left", padx=(6, 2))
            scale = tk.Scale(self.display_bar, from_=0.5, to=3, resolution=0.1, variable=variable)
            scale.config(orient="horizontal", showvalue=False)
            scale.pack(side="left")
            variable.trace_add("write", lambda *_: self.draw_tiles())

    def draw_tiles(self) -> None:
        size = round(self._tile_size * self.zoom.get())
        for _, widget, pixels in self.tiles:
            stretched = np.clip(127.5 + self.contrast.get() * (pixels - 127.5), 0, 255)
            set_widget_image(widget, stretched.astype(np.uint8), size)
        # A caption may be wider than its image.
        widths = [widget.winfo_reqwidth() + 4 for _, widget, _ in self.tiles]
        column_count = max(_ROW_WIDTH_PIXELS // max([size + _TILE_PADDING_PIXELS, *widths]), 1)
        for index, (frame, _, _) in enumerate(self.tiles):
            row, column = divmod(index, column_count)
            frame.grid(row=row, column=column, padx=2, pady=2, sticky="nsew")
        self.resize_to_content()


class ParticleWindow(TileWindow):
    """Particle images, one page at a time."""

    def __init__(self, parent: tk.Misc, title: str, pages: ParticlePages) -> None:
        super().__init__(parent, title, 96)
        self._pages, self._start = pages, 0
        self.previous_button, self.next_button = (
            tk.Button(self.toolbar, text=text, command=partial(self._change_page, step))
            for text, step in (("Previous", -PAGE_SIZE), ("Next", PAGE_SIZE))
        )
        self.status = tk.Label(self.toolbar)
        for widget in self.previous_button, self.next_button, self.status:
            widget.pack(side="left")
        self._change_page(0)

    def _change_page(self, step: int) -> None:
        self._start += step
        stop = min(self._start + PAGE_SIZE, self._pages.particle_count)
        for frame, _, _ in self.tiles:
            frame.destroy()
        self.tiles = []
        for pixels, caption in zip(*self._pages.read_page(slice(self._start, stop))):
            label = tk.Label(self.body, text=caption, compound="top", font=("helvetica", 9))
            label.config(background="white")
            self.tiles.append((label, label, pixels))
        self.previous_button.config(state="normal" if self._start else "disabled")
        self.next_button.config(state="normal" if stop < self._pages.particle_count else "disabled")
        self.status.config(
            text=f"  {self._start + 1} to {stop} of {self._pages.particle_count} particles, "
            "phase-flipped and low-pass filtered"
        )
        self.draw_tiles()


class GalleryWindow(TileWindow):
    """A grid of selectable classes, in which the good classes are initially selected.

    `create_subset` takes the selected class numbers and returns a status message, and
    `show_members` takes one class number. Both are None while the run is in progress.
    """

    def __init__(
        self,
        parent: tk.Misc,
        title: str,
        tiles: Sequence[GalleryTile],
        create_subset: Callable[[list[int]], str] | None,
        show_members: Callable[[int], None] | None,
    ) -> None:
        super().__init__(parent, title, 128)
        # By class number.
        self.is_selected: dict[int, tk.BooleanVar] = {}
        self.member_buttons: dict[int, tk.Button] = {}
        self._particle_counts = {tile.entry["number"]: tile.entry["particles"] for tile in tiles}
        self.total = tk.Label(self.display_bar)
        self.total.pack(side="left", padx=8)
        for tile in tiles:
            self._add_tile(tile, show_members)
        for text, value in ("Select all", True), ("Select none", False):
            command = partial(self._select_all, value)
            tk.Button(self.toolbar, text=text, command=command).pack(side="left")
        self.subset_button = tk.Button(self.toolbar, text="Create subset from selected classes")
        self.subset_button.pack(side="left")
        status = tk.Label(self.toolbar)
        status.pack(side="left", padx=8)
        if create_subset:
            self.subset_button.config(
                command=lambda: status.config(text=create_subset(self.get_selected_classes()))
            )
        else:
            self.subset_button.config(state="disabled")
            status.config(text="The run has not finished.")
        self._update_total()
        self.draw_tiles()

    def get_selected_classes(self) -> list[int]:
        """Return the selected class numbers in ascending order."""
        return sorted(number for number, variable in self.is_selected.items() if variable.get())

    def _add_tile(self, tile: GalleryTile, show_members: Callable[[int], None] | None) -> None:
        entry, pixels, caption = tile
        number, frame = entry["number"], tk.Frame(self.body, background="white")
        variable = tk.BooleanVar(self, bool(entry["particles"]) and not entry["junk"])
        variable.trace_add("write", lambda *_: self._update_total())
        self.is_selected[number] = variable
        toggle = create_image_toggle(frame, pixels, 1, caption, variable)
        toggle.config(foreground="#b02a37" if entry["junk"] else "black", anchor="n")
        toggle.pack(fill="both", expand=True)
        button = tk.Button(frame, text="Members", font=("helvetica", 9), pady=1, state="disabled")
        if show_members and entry["particles"]:
            button.config(command=partial(show_members, number), state="normal")
        button.pack(fill="x")
        self.member_buttons[number] = button
        self.tiles.append((frame, toggle, pixels))

    def _update_total(self) -> None:
        numbers, counts = self.get_selected_classes(), self._particle_counts
        selected_count = sum(counts[number] for number in numbers)
        self.total.config(
            text=f"{len(numbers)} of {len(counts)} classes selected: {selected_count} particles "
            f"({selected_count / max(sum(counts.values()), 1):.1%})"
        )

    def _select_all(self, value: bool) -> None:
        for variable in self.is_selected.values():
            variable.set(value)
