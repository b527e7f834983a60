"""Rendering of Jinja2 templates to self-contained HTML, with its images and scripts embedded."""

from __future__ import annotations

import base64
import io
import pkgutil
from typing import TYPE_CHECKING, Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from PIL import Image

from ..algorithms.backend.kernels import Array
from .charts import convert_to_plotly
from .summaries import (
    Report,
    format_class_status,
    format_helical_symmetry,
    format_resolution,
    get_resolution_limit,
)

if TYPE_CHECKING:  # Matplotlib is slow to import, and most pages do not need it.
    from matplotlib.figure import Figure

_MAX_THUMBNAIL_WIDTH = 192
_SCRIPT_NAMES = ("charts", "grids", "map_viewer", "gallery")  # in order of dependency


def render_template(name: str, report: Report, **context: Any) -> str:
    """Render `templates/<name>.html.j2`, escaping every value that it inserts."""
    return _ENVIRONMENT.get_template(f"{name}.html.j2").render(report=report, **context)


def _encode_figure(figure: Figure) -> str:
    """Encode a figure as a PNG data URI."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100, pil_kwargs={"compress_level": 3})
    return _format_data_uri(buffer, "png")


def _encode_thumbnail(pixels: Array) -> str:
    """Encode a uint8 image as a JPEG data URI, which is a third of the size of a noisy PNG."""
    image, buffer = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((_MAX_THUMBNAIL_WIDTH, image.height))
    image.save(buffer, "jpeg", quality=90)
    return _format_data_uri(buffer, "jpeg")


def _format_data_uri(buffer: io.BytesIO, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _read_script(package: str, path: str) -> Markup:
    """Read a JavaScript file of an installed package, as markup that is not escaped."""
    return Markup((pkgutil.get_data(package, path) or b"").decode())


def _read_plotly_script() -> Markup:
    # `plotly.offline.get_plotlyjs` reads this file too, after slow imports.
    return _read_script("plotly", "package_data/plotly.min.js")


def _read_page_scripts() -> Markup:
    return Markup("\n").join(_read_script(__name__, f"scripts/{name}.js") for name in _SCRIPT_NAMES)


_ENVIRONMENT = Environment(
    loader=PackageLoader("scipion_mlf.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_ENVIRONMENT.globals.update(
    read_plotly_script=_read_plotly_script, read_page_scripts=_read_page_scripts
)
_ENVIRONMENT.filters.update(
    convert_to_plotly=convert_to_plotly,
    encode_figure=_encode_figure,
    encode_thumbnail=_encode_thumbnail,
    format_resolution=format_resolution,
    get_resolution_limit=get_resolution_limit,
    flatten_values=np.ravel,
    format_percent="{:.1%}".format,
    format_class_status=format_class_status,
    format_helical_symmetry=format_helical_symmetry,
)
