"""What all charts share: users' names as plain text, and a file written whole."""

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
    for line in axes.lines[COLOURS:]:
        line.set_linestyle("dashed")
    if 0 < len(names) <= MAX_LEGEND:
        show_names(axes.legend(axes.lines, ["name"] * len(names), fontsize="small").get_texts(), names)


def name_ticks(axis: Any, names: Sequence[str]) -> None:
    axis.set_ticks(range(len(names)), [legible(name, f"#{index}").text for index, name in enumerate(names)])
    show_names(axis.get_ticklabels(), names)


def show_names(texts: Sequence[Text], names: Sequence[str]) -> None:
    """As plain text, never as mathematics, in a font that has the characters."""
    for index, (text, name) in enumerate(zip(texts, names, strict=True)):
        label = legible(name, f"#{index}")
        text.set(text=label.text, parse_math=False)
        if label.font:
            text.set_fontproperties(FontProperties(fname=label.font, size=text.get_fontsize()))


def save(figure: Figure, path: Path) -> None:
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=110)
