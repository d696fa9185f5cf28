"""The guard in front of every result: no command replaces an input, a person's edit or another's result.

Each file gets a receipt that says which command wrote it, and what it wrote.
"""

import itertools
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnseg_ext.data.files import content_hash, digest, read_json, require_version, staged, stamp, write_json
from nnseg_ext.data.locks import LOCK, locked
from nnseg_ext.errors import InputError

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
RECEIPTS = ".receipts"


def set_aside(path: Path) -> Path:
    """Rename a file or a folder to `NAME.outdatedN`."""
    return path.rename(free_name(Path(f"{path}.outdated")))


def free_name(stem: Path) -> Path:
    """With the lowest number that nothing has yet."""
    names = (Path(f"{stem}{number}") for number in itertools.count(1))
    return next(name for name in names if not name.exists() and not name.is_symlink())


def is_set_aside(path: Path) -> bool:
    return bool(re.fullmatch(r"\.outdated\d+", path.suffix))


@dataclass(frozen=True)
class Receipt:
    """What was written to a file, so that a person's edit can be told from it."""

    file: Path
    record: Path

    @classmethod
    def of(cls, file: Path, folder: Path, receipts: Path) -> "Receipt":
        hidden = "." if receipts == folder else ""
        return cls(file, receipts / f"{hidden}{file.relative_to(folder)}.json")

    def signed(self) -> dict[str, Any]:
        """The whole record. `written` has the hashes of what was written, the latest last."""
        content = read_json(self.record) if self.record.exists() else {}
        require_version(content.get("format_version", FORMAT_VERSION), FORMAT_VERSION, self.record)
        return content if "written" in content else {}

    def facts(self) -> dict[str, Any]:
        """The record, unless a kill left the file that the latest one was to replace."""
        signed = self.signed()
        earlier = set(signed.get("written", [])[:-1]) - set(signed.get("written", [])[-1:])
        return {} if earlier and self._content(signed) in earlier else signed

    def edit(self) -> str | None:
        """A hash of the file, if it is there and not as it was written."""
        signed = self.signed()
        content = self._content(signed)
        return None if content in signed.get("written", ()) else content

    def sign(self, draft: Path, facts: dict[str, Any]) -> None:
        """Just before `draft` takes the file's place. A kill at any point leaves neither looking edited."""
        signed = self.signed()
        replaced = [content] if (content := self._content(signed)) in signed.get("written", ()) else []
        written = [*replaced, content_hash(draft)]
        write_json(
            self.record,
            {"format_version": FORMAT_VERSION, "written": written, "stamp": stamp(draft), **facts},
        )

    def sign_over(self, facts: dict[str, Any]) -> None:
        """Whatever the file holds from now on is a person's."""
        write_json(self.record, {"format_version": FORMAT_VERSION, "written": [], **facts})

    def _content(self, signed: dict[str, Any]) -> str | None:
        if not self.file.is_file():
            return None
        return signed["written"][-1] if stamp(self.file) == signed.get("stamp") else content_hash(self.file)


@dataclass(frozen=True)
class Output:
    """A folder, as one command writes to it."""

    folder: Path
    command: str
    inputs: frozenset[Path] = frozenset()
    """Resolved."""
    keeps_others: bool = False
    """Whether a file that this command did not write is set aside. Otherwise `check` refuses it."""
    receipts: Path | None = None
    """By default a hidden folder in `folder`. If it is `folder` itself, they are hidden files."""

    def receipt(self, name: str) -> Receipt:
        return Receipt.of(self.folder / name, self.folder, self.receipts or self.folder / RECEIPTS)

    def written(self) -> dict[str, dict[str, Any]]:
        """The facts of each file that this command ever wrote into the folder itself."""
        names = (record.stem for record in sorted((self.receipts or self.folder / RECEIPTS).glob("*.json")))
        records = {name: self.receipt(name).facts() for name in names}
        return {name: facts for name, facts in records.items() if facts.get("command") == self.command}

    def check(self, names: Iterable[str], cure: str) -> None:
        """Before any work: refuse what writing these files would take out of its place."""
        faults = []
        for name in names:
            file, receipt = self.folder / name, self.receipt(name)
            if file.resolve() in self.inputs:
                faults.append(
                    f"{file} is an input of this command, and would be replaced. Choose another folder."
                )
            elif file.is_dir():
                faults.append(f"{file} is a folder, and a result needs its name. {cure}")
            elif (signed := receipt.signed()) and receipt.edit():
                faults.append(
                    f"{file} was changed after nnseg wrote it. Rename or move it, to keep the changes."
                )
            elif file.exists() and signed.get("command") != self.command and not self.keeps_others:
                faults.append(f"{file} is not from an earlier `nnseg {self.command}`. {cure}")
        if faults:
            raise InputError("\n".join(faults[:10] + [f"And {len(faults) - 10} more."] * (len(faults) > 10)))

    def has_written(self, name: str, text: str) -> bool:
        """Whether the file holds this text, or did before a person edited it."""
        file, content = self.folder / name, digest(text.encode())
        return file.is_file() and content in (
            *self.receipt(name).facts().get("written", [])[-1:],
            content_hash(file),
        )

    @contextmanager
    def writing(self, name: str, **facts: Any) -> Iterator[Path]:
        """Yield a path to write to. It takes the file's place, and sets aside what is not this command's."""
        receipt = self.receipt(name)
        with staged(receipt.file) as draft:
            yield draft
            if receipt.file.is_file() and content_hash(draft) != content_hash(receipt.file):
                self._keep_unless_ours(receipt)
            receipt.sign(draft, {"command": self.command, **facts})

    def write_text(self, name: str, text: str) -> None:
        """A person's edit stays in its place unless there is something new to say."""
        if not self.has_written(name, text):
            with self.writing(name) as draft:
                draft.write_bytes(text.encode())

    def withdraw(self, name: str, keep: bool = False) -> None:
        """Remove a result that is being replaced, or with `keep` set it aside, and remove its receipt."""
        receipt = self.receipt(name)
        if receipt.file.is_file() and keep:
            log.warning(f"The earlier result is now {set_aside(receipt.file)}")
        elif receipt.file.is_file():
            self._keep_unless_ours(receipt)
        receipt.file.unlink(missing_ok=True)
        receipt.record.unlink(missing_ok=True)

    def _keep_unless_ours(self, receipt: Receipt) -> None:
        if receipt.edit() or receipt.signed().get("command") != self.command:
            log.warning(
                f"{receipt.file} is not as `nnseg {self.command}` left it, and is kept as "
                f"{set_aside(receipt.file)}"
            )


@contextmanager
def output_folder(
    folder: Path,
    command: str,
    inputs: Iterable[Path] = (),
    keeps_others: bool = False,
    receipts: Path | None = None,
) -> Iterator[Output]:
    """For one command at a time. A folder that was made for nothing goes again."""
    if folder.is_file():
        raise InputError(f"{folder} is a file. Choose another output folder.")
    new = [each for each in (folder, *folder.parents) if not each.exists()]
    try:
        with locked(folder):
            yield Output(
                folder, command, frozenset(each.resolve() for each in inputs), keeps_others, receipts
            )
    finally:
        if new and [each.name for each in folder.glob("*")] == [LOCK]:
            with suppress(OSError):
                (folder / LOCK).unlink()
                for each in new:
                    each.rmdir()
