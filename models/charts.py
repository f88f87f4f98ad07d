"""Helpers for matplotlib charts: showing users' class and task names, and saving a figure."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.text import Text

from models.files import atomic_write
from models.fonts import legible

COLOURS = 10  # In matplotlib's cycle. Dashes tell the second round from the first.
MAX_LEGEND = 2 * COLOURS


def add_legend(axes: Axes, names: Sequence[str]) -> None:
    """Name the lines of `axes` in a legend, unless there are too many. Lines past the colour cycle are dashed."""
    for line in axes.lines[COLOURS:]:
        line.set_linestyle("dashed")
    if 0 < len(names) <= MAX_LEGEND:
        show_names(axes.legend(axes.lines, ["name"] * len(names), fontsize="small").get_texts(), names)


def name_ticks(axis: Any, names: Sequence[str]) -> None:
    """Put a tick for each name on an axis, at 0, 1, 2 and so on."""
    axis.set_ticks(range(len(names)), [legible(name, f"#{index}").text for index, name in enumerate(names)])
    show_names(axis.get_ticklabels(), names)


def show_names(texts: Sequence[Text], names: Sequence[str]) -> None:
    """Set each text to its name, never parsed as mathematics, in a font that has the characters."""
    for index, (text, name) in enumerate(zip(texts, names, strict=True)):
        label = legible(name, f"#{index}")
        text.set(text=label.text, parse_math=False)
        if label.font:
            text.set_fontproperties(FontProperties(fname=label.font, size=text.get_fontsize()))


def save(figure: Figure, path: Path) -> None:
    """Write a figure as a PNG file, whole or not at all."""
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=110)
