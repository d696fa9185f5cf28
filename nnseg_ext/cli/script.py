"""Lets a file in `preprocessing/` run by itself."""

import sys
from pathlib import Path

from nnseg_ext.cli.app import main, use_utf8


def convert_from(script: str) -> None:
    """Run `nnseg convert --from` the data set that `script` describes, with this process's arguments."""
    use_utf8()
    main(["convert", "--from", Path(script).stem, *sys.argv[1:]])
