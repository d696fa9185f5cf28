import gzip
import os
import shutil
from dataclasses import replace
from itertools import count

import numpy as np
import pytest

from nnseg_ext.data.artifacts import Key, remembered


@pytest.mark.parametrize(
    ("name", "pack"), [("scan.nii", bytes), ("scan.nii.gz", lambda raw: gzip.compress(raw, 0, mtime=0))]
)
def test_a_result_follows_its_inputs_whole_contents_and_not_their_times(tmp_path, name, pack):
    content, calls = bytearray(np.random.default_rng(0).bytes(300_000)), count()
    (file := tmp_path / name).write_bytes(pack(content))

    def result(source):
        return remembered(tmp_path / "record", Key.of("settings", files=[source]), calls.__next__)

    assert result(file) == result(shutil.copy(file, tmp_path / f"copy.{name}")) == result(file) == 0
    before = file.stat()
    content[1000] ^= 1
    file.write_bytes(pack(content))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size and result(file) == 1


def test_other_code_or_settings_make_it_again_and_are_named(tmp_path):
    key, calls = Key({"its plans": 1, "its labels": 2}), count()
    others = replace(key, code="later"), replace(key, settings={"its plans": 1, "its labels": 3})
    assert [remembered(tmp_path / "record", each, calls.__next__) for each in (key, key, *others)] == [
        0,
        0,
        1,
        2,
    ]
    assert [other.changes(key.parts) for other in others] == [["nnseg's code"], ["its labels"]]
