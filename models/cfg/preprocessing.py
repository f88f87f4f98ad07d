"""The keys of [net] that say what input a network was made for."""

from dataclasses import dataclass

from models.cfg.section import Section

MARGIN_KEYS = ("letter_box_align", "letter_box_fill")
PIXEL_KEYS = ("channel_order", "pixel_max", "pixel_mean", "pixel_std")


@dataclass(frozen=True)
class Margin:
    """The padding of a letterboxed image: a grey `fill` from 0 to 255, on all sides or only right and below."""

    fill: int = 128
    in_corner: bool = False

    @classmethod
    def of(cls, net: Section) -> "Margin":
        """Read the padding from a [net] section."""
        align = net.choice("letter_box_align", "centre", ("centre", "center", "corner"))
        return cls(net.integer("letter_box_fill", cls.fill, 0, 255), align == "corner")


@dataclass(frozen=True)
class Pixels:
    """How pixel values are scaled for the first layer.

    It reads (pixels from 0 to `maximum` - `mean`) / `std`, in RGB order unless `bgr`.
    """

    bgr: bool = False
    maximum: float = 1.0
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()

    @classmethod
    def of(cls, net: Section, channels: int) -> "Pixels":
        """Read the scaling from a [net] section, for an input with this many channels."""
        mean, std = (tuple(net.numbers(key)) if key in net.options else () for key in ("pixel_mean", "pixel_std"))
        maximum = net.number("pixel_max", cls.maximum)
        for key, values in (("pixel_mean", mean), ("pixel_std", std)):
            if len(values) not in (0, channels):
                raise net.error(f"{key} needs a number for each of the {channels} channels.", key)
        for key, values in (("pixel_max", (maximum,)), ("pixel_std", std)):
            if min(values, default=1) <= 0:
                raise net.error(f"{key} must be above 0.", key)
        return cls(net.choice("channel_order", "rgb", ("rgb", "bgr")) == "bgr", maximum, mean, std)
