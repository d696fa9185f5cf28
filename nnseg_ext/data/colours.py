"""One colour for each structure, the same in reports and in result files."""

from collections.abc import Iterable

from PIL import ImageColor

# No grey or brown, which would vanish on a scan.
_COLOURS = (
    *("#2f7ed8", "#f5821f", "#2fb344", "#e6303a", "#9a5fe0", "#00b8c8", "#ee4fc0", "#e0c000", "#8cd11e"),
    *("#1a3fb0", "#ffb37a", "#00805f", "#ff9aa8", "#c9a8ff", "#8fdcff", "#a0156b", "#f5ee8a", "#9ff0c0"),
)


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def class_rgb(label: int) -> tuple[int, ...]:
    """From 0 to 255."""
    return ImageColor.getrgb(colour(label - 1))


def colours_of(structures: Iterable[str]) -> dict[str, str]:
    return {name: colour(index) for index, name in enumerate(structures)}
