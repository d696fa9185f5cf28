"""Files that appear whole or not at all."""

import errno
import hashlib
import json
import secrets
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nnseg_ext.errors import DiskFullError, InputError

DRAFT = ".partial"
FULL_BYTES = 2**20

Readable = Path | zipfile.Path


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a path to write a file or a new folder to. It becomes `target` on success."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f"{DRAFT}{secrets.token_hex(4)}.{target.name}")
    try:
        yield draft
        if not draft.is_dir() and not (draft.is_file() and draft.stat().st_size):
            raise OSError(f"{target}: nothing was written.")
        draft.replace(target)
    except (OSError, RuntimeError) as error:
        # torch, ITK and blosc2 each report a full disk in words of their own.
        full = isinstance(error, DiskFullError) or getattr(error, "errno", None) in (
            errno.ENOSPC,
            errno.EDQUOT,
        )
        if full or shutil.disk_usage(target.parent).free < FULL_BYTES:
            raise DiskFullError(
                f"{target}: the disk is full. Free some space, and repeat the command."
            ) from error
        raise
    finally:
        _remove(draft)


def remove_drafts(folder: Path) -> None:
    """Those that a killed process left. Only for the holder of the folder's lock."""
    for draft in folder.glob(f"{DRAFT}*"):
        _remove(draft)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def visible_entries(folder: Path) -> list[Path]:
    """The folder's entries, without dot files such as `.DS_Store`. A missing folder has none."""
    return sorted(folder.glob("[!.]*"))


def read_json(path: Readable) -> Any:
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


def content_hash(file: Path) -> str:
    """The `digest` of a file's bytes, without holding them all."""
    total = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(2**20):
            total.update(block)
    return total.hexdigest()[:16]


def stamp(path: Path) -> str:
    """Changes whenever the file is written again, and costs no read."""
    status = path.stat()
    return f"{status.st_size}:{status.st_mtime_ns}"
