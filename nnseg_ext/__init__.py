"""CT and MRI segmentation from few labels, built on nnU-Net v2.

Each name is imported when it is first used, so importing this package takes no time and changes nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nnseg_ext.data.convert import convert
    from nnseg_ext.data.sources import Sources
    from nnseg_ext.errors import InputError
    from nnseg_ext.evaluation.evaluate import evaluate
    from nnseg_ext.inference.export import export
    from nnseg_ext.inference.loaded import LoadedModel, load
    from nnseg_ext.inference.predict import predict
    from nnseg_ext.labelling.suggest import suggest
    from nnseg_ext.pipeline.run import run
    from nnseg_ext.pipeline.train import train
    from nnseg_ext.planning.plan import plan
    from nnseg_ext.planning.settings import load_settings

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "LoadedModel",
    "Sources",
    "convert",
    "evaluate",
    "export",
    "load",
    "load_settings",
    "plan",
    "predict",
    "run",
    "suggest",
    "train",
]

_MODULES = {
    "InputError": "errors",
    "LoadedModel": "inference.loaded",
    "Sources": "data.sources",
    "convert": "data.convert",
    "evaluate": "evaluation.evaluate",
    "export": "inference.export",
    "load": "inference.loaded",
    "load_settings": "planning.settings",
    "plan": "planning.plan",
    "predict": "inference.predict",
    "run": "pipeline.run",
    "suggest": "labelling.suggest",
    "train": "pipeline.train",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
