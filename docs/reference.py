"""Prints `api.md` from the docstrings. `make reference` runs it."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import nnseg_ext


def section(name: str, public: Any) -> Iterator[str]:
    yield f"## `{name}`"
    summary, *parts = re.split(r"\n(Args|Returns|Raises):\n", inspect.getdoc(public) or "")
    if inspect.isclass(public):
        yield summary.strip()
        body = ast.parse(inspect.getsource(public)).body[0].body  # type: ignore[attr-defined]
        yield "\n".join(
            f"- `{ast.unparse(field.target)}`: {' '.join(text.value.value.split())}"  # type: ignore[attr-defined]
            for field, text in pairwise(body)
            if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
        )
        for method, own in vars(public).items():
            if inspect.isfunction(own) and "Args:" in (own.__doc__ or ""):
                yield from section(f"{name}.{method}", own)
        return
    parameters = [own.replace(annotation=own.empty) for own in inspect.signature(public).parameters.values()]
    signature = inspect.Signature([own for own in parameters if own.name != "self"])
    yield "`" + name + re.sub(r"<function (\w+) at \w+>", r"\1", str(signature)) + "`"
    yield summary.strip()
    for title, text in zip(parts[::2], parts[1::2], strict=True):
        entries = [" ".join(each.split()) for each in re.split(r"\n(?=\S)", textwrap.dedent(text).strip())]
        if title == "Args":
            yield "\n".join(re.sub(r"^(\w+):", r"- `\1`:", entry) for entry in entries)
        else:
            yield f"{title}: {' '.join(entries)}"


if __name__ == "__main__":
    sections = (text for name in nnseg_ext.__all__ for text in section(name, getattr(nnseg_ext, name)))
    print(
        "# Python reference",
        "Made from the docstrings, by `make reference`.",
        *filter(None, sections),
        sep="\n\n",
    )
