"""Records that cannot be changed, at any depth."""

import json
from collections.abc import Mapping
from typing import Any, NoReturn

from pydantic import BaseModel, ConfigDict


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class FrozenDict(dict[str, Any]):
    """Unlike a mapping proxy, it can be pickled and written as JSON."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("This mapping is frozen. Change a copy from `thawed`.")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)


def frozen(content: Any) -> Any:
    if isinstance(content, Mapping):
        return FrozenDict({key: frozen(value) for key, value in content.items()})
    return tuple(map(frozen, content)) if isinstance(content, list | tuple) else content


def thawed(content: Any) -> Any:
    """A copy in plain dicts and lists."""
    return json.loads(json.dumps(content))
