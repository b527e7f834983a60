"""The indication that a wizard is reading its input."""

from __future__ import annotations

import tkinter as tk
from contextlib import contextmanager
from typing import Iterator

from pyworkflow import Config


@contextmanager
def show_busy_message(window: tk.Toplevel, text: str) -> Iterator[None]:
    """Cover the middle of `window` with `text`, and show the busy cursor, during the context."""
    label = tk.Label(window, text=text, padx=24, pady=16, relief="raised")
    label.config(background=Config.SCIPION_MAIN_COLOR, foreground="white")
    label.place(relx=0.5, rely=0.5, anchor="center")
    window.config(cursor="watch")
    # The event loop does not run during the context, and idle tasks alone do not paint the label.
    window.update()
    try:
        yield
    finally:
        label.destroy()
        window.config(cursor="")
