"""The file formats of figures. Commands name them before matplotlib is loaded."""

from enum import StrEnum


class FigureFormat(StrEnum):
    PNG = "png"
    SVG = "svg"
