"""Tk windows that display a figure, and the image widgets of galleries."""

from __future__ import annotations

import tkinter as tk
from typing import Any

from matplotlib.backends.backend_tkagg import FigureCanvasTkAgg, NavigationToolbar2Tk
from matplotlib.figure import Figure
from PIL import Image, ImageTk


class ScrolledWindow(tk.Toplevel):
    """A window with a `toolbar` frame above a vertically scrollable `body` frame."""

    def __init__(self, parent: tk.Misc, title: str) -> None:
        super().__init__(parent, background="white")
        self.title(title)
        self.toolbar = tk.Frame(self)
        self._canvas = tk.Canvas(self, bg="white", highlightthickness=0)
        self.body = tk.Frame(self._canvas, bg="white")
        scrollbar = tk.Scrollbar(self, command=self._canvas.yview)
        self._canvas.config(yscrollcommand=scrollbar.set)
        self._canvas.create_window(0, 0, window=self.body, anchor="nw")
        self.toolbar.pack(fill="x")
        scrollbar.pack(side="right", fill="y")
        self._canvas.pack(fill="both", expand=True)
        self.bind("<Button-4>", lambda _: self._canvas.yview_scroll(-2, "units"))
        self.bind("<Button-5>", lambda _: self._canvas.yview_scroll(2, "units"))

    def resize_to_content(self) -> None:
        """Fit the window to `body`, up to 80 % of the screen height."""
        self.update_idletasks()
        width, height = self.body.winfo_reqwidth(), self.body.winfo_reqheight()
        visible_height = min(height, 0.8 * self.winfo_screenheight())
        self._canvas.config(width=width, height=visible_height, scrollregion=(0, 0, width, height))


class FigureWindow(ScrolledWindow):
    """A matplotlib figure with its navigation toolbar."""

    def __init__(self, parent: tk.Misc, title: str, figure: Figure) -> None:
        super().__init__(parent, title)
        self.figure = figure
        canvas = FigureCanvasTkAgg(figure, self.body)
        NavigationToolbar2Tk(canvas, self.toolbar)
        canvas.get_tk_widget().pack()
        canvas.draw()
        self.resize_to_content()


def create_image_toggle(
    parent: tk.Misc, pixels: Any, size: int, caption: str, variable: tk.Variable
) -> tk.Checkbutton:
    """Create a button with a uint8 image, `size` pixels wide, that is blue while selected."""
    button = tk.Checkbutton(
        parent,
        text=caption,
        compound="top",
        variable=variable,
        indicatoron=False,
        selectcolor="#b9d7ff",
        offrelief="flat",
        padx=4,
        pady=4,
        font=("helvetica", 9),
        background="white",
        highlightthickness=0,
    )
    set_widget_image(button, pixels, size)
    return button


def set_widget_image(widget: Any, pixels: Any, size: int) -> None:
    """Show a uint8 image on a label or button, `size` pixels wide."""
    # Tk holds no reference, so the image would otherwise be garbage-collected.
    widget.photo = ImageTk.PhotoImage(Image.fromarray(pixels).resize((size, size)), master=widget)
    widget.config(image=widget.photo)
