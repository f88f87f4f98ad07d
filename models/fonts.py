"""Finding a font that can show a name."""

from functools import cache
from typing import NamedTuple


class Label(NamedTuple):
    """Text that can be drawn, and the font file that it needs; None if any font will do."""

    text: str
    font: str | None = None


@cache
def legible(name: str, fallback: str) -> Label:
    """Return a name, cut to 40 characters, with a font that can show it; or `fallback` if no installed font can."""
    name = " ".join(name.split())
    name = name if len(name) <= 40 else name[:37] + "..."
    if name.isascii() and name.isprintable():
        return Label(name)
    from matplotlib import font_manager, ft2font

    files = {font.fname for font in font_manager.fontManager.ttflist if "lastresort" not in font.fname.lower()}
    for file in sorted(files, key=lambda file: (not file.endswith("DejaVuSans.ttf"), len(file), file)):
        try:
            font = ft2font.FT2Font(file)
        except (OSError, RuntimeError):
            continue
        if font.scalable and all(font.get_char_index(ord(character)) for character in name):
            return Label(name, file)
    return Label(fallback)
