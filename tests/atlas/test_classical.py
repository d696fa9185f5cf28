from support import TINY

from nnseg_ext.data.phantoms import NAMES
from nnseg_ext.evaluation.overlap import count_overlaps
from nnseg_ext.inference.predict import predict
from nnseg_ext.pipeline.run import run
from nnseg_ext.planning.settings import load_settings


def test_it_finds_the_organs_of_an_unseen_phantom_with_no_network(labelled_cohort, tmp_path):
    settings = load_settings(overrides=[*TINY, "method=classical", "spacing=7"])
    assert (
        run(labelled_cohort.sources, tmp_path / "model", settings, device="cpu").table["model"]["liver"] > 0.8
    )
    assert not (tmp_path / "model/weights").exists()
    (result,) = predict(tmp_path / "model", labelled_cohort.test_images, tmp_path / "out")
    maps = (NAMES.read_labels(file).voxels for file in (labelled_cohort.test_labels / result.name, result))
    overlaps = count_overlaps(*maps, NAMES.ignore)
    assert (
        min(overlaps[NAMES.classes[name]].dice for name in ("liver", "spleen", "kidney_left", "kidney_right"))
        > 0.7
    )
