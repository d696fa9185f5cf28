from dataclasses import astuple

import numpy as np
import pytest
from support import CPU, TINY, make_trainer, planned

from nnseg_ext.data.phantoms import write_cohort
from nnseg_ext.data.volumes import read_scan
from nnseg_ext.inference.model import ScanCache
from nnseg_ext.planning.fingerprint import take_fingerprint
from nnseg_ext.planning.settings import load_settings
from nnseg_ext.stages.expert import group_experts


def test_only_narrow_organs_under_a_coarse_generalist_get_a_finer_grid(tiny, tmp_path):
    fingerprint = take_fingerprint(tiny.dataset, tmp_path)
    labels = {name: tiny.dataset.names.classes[name] for name in ("liver", "aorta")}

    def groups(spacing, *settings, steps=1000):
        given = load_settings(overrides=settings).expert
        return [astuple(group) for group in group_experts(labels, fingerprint, spacing, given, steps)]

    plain = [(["liver", "aorta"], 1, 0.5)]
    assert groups(3) == [(["aorta"], 1.5, 0.75), (["liver"], 1, 0.25)]
    assert groups(2) == groups(3, "expert.zoom=1") == plain
    assert groups(3, steps=70) == groups(3, "expert.epochs=1", "expert.steps_per_epoch=10") == plain
    assert groups(2, "expert.zoom=2")[0] == (["aorta"], 2, 0.75)


def test_a_zoomed_expert_trains_and_predicts_on_its_own_grid(tiny):
    case, names = tiny.split.train[0], ("3d_iso", "expert_liver")
    coarse, fine = (tiny.store(name).load(case) for name in names)
    assert np.divide(fine.frame.shape, coarse.frame.shape) == pytest.approx([1.5] * 3, abs=0.05)
    prepare = ScanCache(read_scan(tiny.dataset.cases[case].images)).prepared
    for name, stored in zip(names, (coarse, fine), strict=True):
        assert np.array_equal(prepare(tiny.networks[name].segmenter(CPU)).image, stored.image[:])


def test_a_brief_expert_leaves_out_pseudo_labels_where_whole_scans_are_labelled(tiny, tmp_path):
    assert make_trainer(tiny, "expert_liver").stage.method.reads
    sources = write_cohort(tmp_path / "scans", full=2, sparse=0, unlabelled=1, test=0, spacing=8).sources
    fold = planned(tmp_path, sources)
    assert make_trainer(fold, "3d_iso").stage.method.reads
    assert not make_trainer(fold, "expert_liver").stage.method.reads
    assert not fold.store("expert_liver").unlabelled.exists()

    for setting in ("expert.pseudo_weight=1", "expert.steps_per_epoch=500", "expert.start=random"):
        fold = planned(tmp_path, sources, [*TINY, setting])
        assert make_trainer(fold, "expert_liver").stage.method.reads
        assert fold.store("expert_liver").load(fold.split.unlabelled[0]).frame.shape
