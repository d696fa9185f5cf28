"""The one store of results that can be made again, and the one rule for when they are up to date."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeVar

from isal.isal_zlib import crc32

from nnseg_ext.data.files import digest, staged

RECORDS = ".records"
FILES, CODE = "its files", "nnseg's code"
_DIGEST_BYTES, _NOTHING = 16, object()

Result = TypeVar("Result")


@cache
def code_version() -> str:
    """A hash of this package's source."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return digest(b"".join(file.read_bytes() for file in sources))


@dataclass(frozen=True)
class Key:
    """What a result is made from."""

    settings: Mapping[str, Any]
    """JSON values, by the words that tell the user which has changed."""
    files: Sequence[Path] = ()
    """They count by their whole contents, and not by their names or times."""
    code: str | None = field(default_factory=code_version)
    """None for a result that must outlive an upgrade."""

    @classmethod
    def of(cls, *settings: Any, files: Sequence[Path] = ()) -> "Key":
        """For a result that is made again without a word."""
        return cls({"its settings": settings}, files)

    @cached_property
    def parts(self) -> dict[str, Any]:
        """To be stored with the result."""
        others = {FILES: self.files and digest(list(map(checksum, self.files))), CODE: self.code}
        return {**self.settings, **{name: value for name, value in others.items() if value}}

    @property
    def digest(self) -> str:
        return digest(self.parts)

    def changes(self, stored: Mapping[str, Any]) -> list[str]:
        """The names of the parts that differ from those stored with a result."""
        return [name for name, value in self.parts.items() if stored.get(name) != value]

    @cached_property
    def _untouched(self) -> bytes:
        """Equal only while no file has been written to, in which case none needs to be read."""
        statuses = [file.stat() for file in self.files]
        times = [(each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in statuses]
        return digest([dict(self.settings), times, self.code]).encode()


def remembered(record: Path, key: Key | None, compute: Callable[[], Result]) -> Result:
    """What `compute` gave before for the same key. Without a key, its first result stays for good."""
    if (result := recalled(record, key, _NOTHING)) is not _NOTHING:
        return result
    # `compute` may replace files that the record vouches for, and a person may change its inputs meanwhile.
    record.unlink(missing_ok=True)
    key = key or Key({})
    head, tail = key.digest.encode(), key._untouched
    result = compute()
    with staged(record) as draft:
        draft.write_bytes(head + pickle.dumps(result) + tail)
    return result


def recalled(record: Path, key: Key | None, default: Any = None) -> Any:
    """What `remembered` has kept for this key, or else `default`."""
    if not record.exists():
        return default
    content = record.read_bytes()
    if key and not content.endswith(key._untouched):
        if not content.startswith(key.digest.encode()):
            return default
        with staged(record) as draft:
            draft.write_bytes(content[:-_DIGEST_BYTES] + key._untouched)
    return pickle.loads(content[_DIGEST_BYTES:])


def checksum(file: Path) -> tuple[int, str]:
    """Stands for a file's whole contents. gzip ends in a checksum of them, so only its end is read."""
    if file.suffix.lower() == ".gz":
        return size_and_tail(file)
    total = 0
    with file.open("rb") as stream:
        while block := stream.read(2**20):
            total = crc32(block, total)
        return stream.tell(), f"{total:x}"


def size_and_tail(file: Path) -> tuple[int, str]:
    size = file.stat().st_size
    with file.open("rb") as stream:
        stream.seek(max(size - 2**16, 0))
        return size, digest(stream.read())
