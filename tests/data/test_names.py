import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnseg_ext.data.legend import legend_texts
from nnseg_ext.data.names import Names
from nnseg_ext.errors import InputError


@given(st.lists(st.integers(1, 65535), min_size=1, max_size=12, unique=True))
def test_values_survive_the_way_to_classes_and_back(values):
    names = Names.parse({f"organ {index}": value for index, value in enumerate(values)})
    labels = np.array([0, *values], np.int32).reshape(1, 1, -1)
    classes = names.encode(labels, "labels")
    assert sorted(classes.ravel()) == list(range(len(values) + 1))
    assert np.array_equal(names.decode(classes), labels)
    assert Names.parse(names.to_json()) == names


def test_a_list_merges_values_and_results_carry_the_first():
    names = Names.parse({"intestine": [7, 3]})
    assert names.decode(names.encode(np.array([[[3, 7, 0]]]), "labels")).tolist() == [[[7, 7, 0]]]


def test_names_that_say_a_side():
    sided = ["kidney_left", "RightLung", "Adrenal L", "lt-femur", "Parotid_R"]
    names = Names.parse({name: value for value, name in enumerate([*sided, "liver", "cleft"], start=1)})
    assert names.sided() == sided


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"liver": 1, "spleen": 1}', "both have the value 1"),
        ('{"liver": 1, "liver": 2}', "given twice"),
        ('{"liver": 1, "Liver ": 2}', "too like another"),
        ('{"liver": 0}', "both have the value 0"),
        ('{"1": "liver"}', '"name": value'),
        ('{"liver": 1.5}', "whole number"),
        ("{}", "names 0 structures"),
        ("liver,1", "not valid JSON"),
    ],
)
def test_bad_names_file(tmp_path, text, cause):
    (tmp_path / "names.json").write_text(text)
    with pytest.raises(InputError, match=rf"names\.json.*{cause}"):
        Names.read(tmp_path / "names.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_names_file_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "names.json").write_text('{\r\n"Background": 0, "rate é": "2"}', encoding=encoding)
    assert Names.read(tmp_path / "names.json").structures == {"rate é": (2,)}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "snap.txt",
            '# IDX -R- -G- -B- -A-- VIS MSH LABEL\r\n  0 0 0 0 0 0 0 "Clear Label"\r\n'
            '  2 9 0 0 0.5 1 1 "left kidney"\r\n 7 0 9 0 1 1 1 "liver"\r\n',
        ),
        (
            "slicer.ctbl",
            "# Color table file\n0 Air 0 0 0 0\n2 left_kidney 255 0 0 255\n7 liver 0 255 0 255\n",
        ),
        (
            "slicer.csv",
            "LabelValue,Name,Color_R,Color_G,Color_B,Color_A,Category_CodeValue,Type_CodeMeaning,TypeModifier_CodeMeaning\n"
            "0,Background,0,0,0,0,,,\n"
            "2,left kidney,9,0,0,255,123,Kidney,Left\n7,liver,0,9,0,255,123,Liver,\n",
        ),
        (
            "dseg.tsv",
            "index\tname\tabbreviation\tcolor\n2\tleft kidney\tLK\t#ff0000\n7\tliver\tLi\t#00ff00\n",
        ),
        ("dataset.json", '{"name": "Task", "labels": {"0": "nothing", "2": "left kidney", "7": "liver"}}'),
        ("pandas.csv", ",name,value,notes\n0,left\u00a0kidney\u200b,2.0,small\n1,\u00a0liver, 7\u00a0,\n"),
    ],
)
def test_other_programs_names_files(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    names = Names.read(tmp_path / name)
    assert [names.structures[each] for each in names.select(["left kidney", "liver"])] == [(2,), (7,)]
    assert len(names.structures) == 2


def test_our_own_legend_is_a_names_file(tmp_path):
    names = Names.parse({"c\u00f4lon": 3, "Liver+5mm": 300})
    for name, text in legend_texts(names).items():
        (tmp_path / name).write_bytes(text.encode())
        assert Names.read(tmp_path / name) == names
