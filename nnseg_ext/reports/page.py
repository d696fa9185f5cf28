"""HTML pages that hold everything they show. Every value is escaped."""

import base64
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from nnseg_ext.data.files import staged


@dataclass(frozen=True)
class Cell:
    text: str
    best: bool = False


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[Cell]]
    text_columns: int = 1
    """This many columns are aligned left; the rest hold numbers."""

    @classmethod
    def of(cls, header: Sequence[str], rows: Iterable[Iterable[object]], text_columns: int = 1) -> "Table":
        return cls(list(header), [[Cell(str(value)) for value in row] for row in rows], text_columns)


def data_source(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def picture_source(picture: Image.Image) -> str:
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=88, subsampling=0)
    return data_source(buffer.getvalue(), "image/jpeg")


def write_page(file: Path, template: str, **values: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    with staged(file) as draft:
        draft.write_text(
            environment.get_template(template).render(version=version("nnseg_ext"), **values), "utf-8"
        )
