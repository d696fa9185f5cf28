"""What all charts share."""

import io
import math
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nnseg_ext.reports.page import data_source

WIDTH_INCHES = 11
MAX_LABEL = 28
_STYLE: dict[Any, Any] = {
    # A name with dollar signs is not a formula.
    "text.parse_math": False,
    # The browser draws the text, so any script's letters show.
    "svg.fonttype": "none",
    "svg.hashsalt": "nnseg",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "font.size": 9.5,
    "axes.titlesize": 10.5,
}


def short(text: str) -> str:
    half = MAX_LABEL // 2
    return text if len(text) <= MAX_LABEL else f"{text[:half]}…{text[-half:]}"


def panels(count: int, columns: int, height: float) -> tuple[Figure, list[Axes]]:
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(WIDTH_INCHES, rows * height), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def figure_source(draw: Callable[..., Figure], *arguments: Any) -> str:
    """Draw a chart in the reports' style, whatever style the caller's program has set."""
    buffer = io.BytesIO()
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        draw(*arguments).savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return data_source(buffer.getvalue(), "image/svg+xml")
