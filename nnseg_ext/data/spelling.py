"""When two spellings mean the same structure."""

import re
import unicodedata

SIDES = {"left", "right", "l", "r", "lt", "rt"}
# Invisible too, but some scripts spell with them.
_JOINERS = "\u200c\u200d"


def typed(text: str) -> str:
    """What a person sees of a cell or a name: no invisible marks, one kind of space, none at the ends."""
    visible = "".join(
        each
        for each in unicodedata.normalize("NFC", text)
        if unicodedata.category(each) != "Cf" or each in _JOINERS
    )
    return re.sub(r"[^\S\t\n\r]+", " ", visible).strip()


def plain(name: str) -> str:
    """Without letter case and spacing, which never tell two structures apart."""
    return re.sub(r"[\s_]+", "_", typed(name)).strip("_").lower()


def loose(name: str) -> str:
    """Also without punctuation, and with the side last. Signs stay: `Liver+5mm` is not `Liver-5mm`."""
    parts = re.findall(r"[^\W_]+|[+<>*]", plain(name))
    return "_".join(sorted(parts, key=("left", "right").__contains__))


def slug(name: str) -> str:
    """A name as it may appear in configuration and file names."""
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFC", name)).strip("_").lower()


def words(name: str) -> list[str]:
    """`LeftKidney`, `left_kidney` and `Left kidney` all give the same."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
