import pytest

from nnseg_ext.data.case_table import CaseNote, read_case_table
from nnseg_ext.data.names import Names
from nnseg_ext.data.slice_lists import read_slice_lists
from nnseg_ext.data.tables import read_table, write_table
from nnseg_ext.errors import InputError

NAMES = Names.parse({"liver": [6, "Leber"], "intestine": [3, 4]})


@pytest.mark.parametrize(
    "text",
    [
        'name,value,aliases\nliver,6,Leber\nintestine,"3,4",\n',
        "\ufeffOur organs;;\r\n;;\r\nAlias;NAME ;Value\r\n"
        "Leber;liver;6.0\r\n;;\r\n;intestine;3\r\n;Intestine;4\r\n",
        "sep=\t\nstructure\tlabel\taliases\tcomment\nliver\t6\tLeber\tbig, dark\nintestine\t3|4\n",
    ],
)
def test_names_table_as_spreadsheets_save_it(tmp_path, text):
    (tmp_path / "names.csv").write_bytes(text.encode())
    names = Names.read(tmp_path / "names.csv")
    assert names == NAMES and names.select(["LEBER"]) == ["liver"]


@pytest.mark.parametrize("value", ["", "#N/A", "about 6"])
def test_a_value_that_is_no_number_is_not_taken_for_an_alias(tmp_path, value):
    (tmp_path / "names.csv").write_text(f"name,value\nspleen,2\nliver,{value}\n")
    with pytest.raises(InputError, match=f"the value of 'liver' is '{value}'"):
        Names.read(tmp_path / "names.csv")


def test_accents_match_however_they_are_composed():
    assert Names.parse(["c\u00f4lon"]).select(["Co\u0302lon"]) == ["c\u00f4lon"]


def test_cases_table_as_a_spreadsheet_saves_it(tmp_path):
    text = (
        '\ufeffCase ID;Patient;Not annotated;Absent\r\n007;0012;"Liver; INTESTINE";\r\n;;;\r\nb;;;liver\r\n'
    )
    (tmp_path / "cases.csv").write_bytes(text.encode())
    expected = {"007": CaseNote("0012", ["liver", "intestine"]), "b": CaseNote(absent=["liver"])}
    assert read_case_table(tmp_path / "cases.csv", NAMES) == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"case,not_annotated\na,liver,intestine\n", "longer than the header"),
        (b"case,not_annotated\na,lung\n", "case a: Unknown structure lung"),
        (b"case,patient\na,1\na,2\n", "two things about the case a"),
        (b"case,patient,unannotated\na,1,liver\n", "the column 'unannotated' is not understood"),
        (b"case;missing\na;liver\n", "the column 'missing' is not understood"),
        (b"case,patient,\na,1,liver\n", "the column '3' is not understood"),
        (b"scan,who\na,1\n", "no header with the columns case"),
        (b"case,patient\na,Jos\xe9\n", "Save it as CSV UTF-8"),
    ],
)
def test_bad_cases_table(tmp_path, content, cause):
    (tmp_path / "cases.csv").write_bytes(content)
    with pytest.raises(InputError, match=rf"cases\.csv: .*{cause}"):
        read_case_table(tmp_path / "cases.csv", NAMES)


def test_formulas_are_disarmed_and_read_back(tmp_path):
    write_table(tmp_path / "t.csv", ["a", "b"], [("=1+1", -2.5), ("'x", float("nan"))])
    assert (tmp_path / "t.csv").read_text() == "a,b\n'=1+1,-2.5\n'x,\n"
    assert read_table(tmp_path / "t.csv", {"a": (), "b": ()}) == [
        {"a": "=1+1", "b": "-2.5"},
        {"a": "'x", "b": ""},
    ]


def test_unusual_spaces_remarks_and_empty_columns_change_nothing(tmp_path):
    text = "case\u00a0,patient,absent,Comment: age,site\n\u200ba\u00a0,P\u202f1,\u00a0liver ,61,\n"
    (tmp_path / "cases.csv").write_bytes(text.encode())
    assert read_case_table(tmp_path / "cases.csv", NAMES) == {"a": CaseNote("P 1", absent=["liver"])}


def test_slice_lists_as_programs_and_people_write_them(tmp_path):
    (file := tmp_path / "slices.json").write_text('{"a ": [4.0, "5", 6], "b": "All", "c": 3}')
    assert read_slice_lists(file) == {"a": [4, 5, 6], "b": "all", "c": [3]}
    for slip in ("4.5", "true", '"4-9"'):
        file.write_text(f'{{"a": [1, {slip}]}}')
        with pytest.raises(InputError, match=r"slices\.json: a has the slice"):
            read_slice_lists(file)
