"""Public data sets. Each script in `preprocessing/` describes one, in a function `sources(root)`."""

import runpy
from pathlib import Path

from nnseg_ext.data.sources import Sources
from nnseg_ext.data.workspace import bundled
from nnseg_ext.errors import InputError


def public_sources(name: str, root: Path) -> Sources:
    """The files of a public data set that was unpacked into `root`."""
    scripts = {script.stem: script for script in sorted(bundled("preprocessing").glob("*.py"))}
    if name.lower() not in scripts:
        raise InputError(f"There is no conversion for '{name}'. Choose from {', '.join(scripts)}.")
    return runpy.run_path(str(scripts[name.lower()]))["sources"](root)
