import pytest

from seg_uncertainty.core.classes import VOID, ClassTable
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.data.answers import UNSURE, Answer, read_answers, with_names, write_answers

CLASSES = ClassTable.of({0: "dry land", 3: "=water", 7: "unsure"})
HEADER = "id,name,x,y,chance,answer\n"


def read(tmp_path, text):
    (tmp_path / "answers.csv").write_text(text, encoding="utf-8")
    return read_answers(tmp_path / "answers.csv", CLASSES)


def test_answers_come_back_as_they_were_written(tmp_path):
    answers = [
        Answer("k-1", "-a, b", (5, 9), 1.25e-6, 1),
        Answer("k-2", "scan", (1, 2, 3), 0.5, VOID),
        Answer("k-3", "c", (0, 0), 1.0, UNSURE),
        Answer("k-10", "c", (0, 1), 1.0, 2),
    ]
    write_answers(tmp_path / "answers.csv", answers, CLASSES)
    assert (tmp_path / "answers.csv").read_text().splitlines()[:3] == [
        "id,name,x,y,z,chance,answer",
        '"k-1","\'-a, b",9,5,"",1.25e-06,"\'=water"',
        '"k-2","scan",1,2,3,0.5,"void"',
    ]
    assert read_answers(tmp_path / "answers.csv", CLASSES) == answers


def test_a_file_that_a_spreadsheet_has_sorted_and_saved_still_reads(tmp_path):
    text = (
        "\ufeffMy answers;;;;;;\r\nAnswer;ID;Name;X;Y;Chance;Note\r\n;;;;;;\r\n"
        "3.0;K-10;7;9;5;1,25E-06;\r\n;k-3;b;0;0;0,5;later\r\nDry_Land ;k-2;b;1.0;2;0,5;\r\n"
    )
    answers = with_names(read(tmp_path, text), ["007", "b"])
    assert answers == [Answer("k-2", "b", (2, 1), 0.5, 0), Answer("k-10", "007", (5, 9), 1.25e-6, 1)]


def test_a_name_matches_however_its_accents_are_stored_and_void_may_be_typed_as_on_its_button(tmp_path):
    answers = with_names(read(tmp_path, HEADER + "k-1,caf\u00e9,1,1,0.5,No class\n"), ["cafe\u0301"])
    assert answers == [Answer("k-1", "cafe\u0301", (1, 1), 0.5, VOID)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,name,x,y,chance\nk-1,a,1,1,0.5\n", "with the columns id, name, x, y, chance, answer"),
        (HEADER + "k-1,a,1,1,0.5,\n", "answer is empty"),
        (HEADER + "k-1,a,1,1,0.00,0\n", "line 2: its chance is '0.00'"),
        (HEADER + "k-1,a,1.5,1,0.5,0\n", "line 2: its x is '1.5'"),
        (HEADER + "k-1,a,1,1,0.5,sea\n", "line 2: the answer 'sea' is no class"),
        (HEADER + "k-1,a,1,1,0.5,0\nk-1,a,1,1,0.5,3\n", "line 3: it answers k-1 a second time"),
    ],
)
def test_a_fault_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)
