"""Files that appear whole or not at all."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nnseg_ext.errors import InputError


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a path to write a file or a new folder to. It becomes `target` on success."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".partial{os.getpid()}.{target.name}")
    try:
        yield draft
        draft.replace(target)
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        draft.unlink(missing_ok=True)


def visible_entries(folder: Path) -> list[Path]:
    """The folder's entries, without dot files such as `.DS_Store`. A missing folder has none."""
    return sorted(folder.glob("[!.]*"))


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes(), object_pairs_hook=_unique_keys)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON ({error}).") from error


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content:
            raise ValueError(f"'{key}' is given twice")
        content[key] = value
    return content


def write_json(path: Path, content: Any) -> None:
    with staged(path) as draft:
        draft.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def require_version(found: object, supported: int, source: Path | str) -> None:
    if found != supported:
        raise InputError(
            f"{source}: its format version is {found}, and this release reads version {supported}. "
            "Upgrade nnseg_ext."
        )


def digest(content: Any) -> str:
    """A short hash of bytes, or of anything that JSON can hold."""
    raw = content if isinstance(content, bytes) else json.dumps(content, sort_keys=True).encode()
    return hashlib.sha256(raw).hexdigest()[:16]


def stamp(path: Path) -> str:
    """Changes whenever the file is written again, and costs no read."""
    status = path.stat()
    return f"{status.st_size}:{status.st_mtime_ns}"
