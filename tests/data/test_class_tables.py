import json

import pytest

from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.data.classes import read_classes
from seg_uncertainty.data.label_map import LabelMap, read_label_map

NAMES = ("sky", "Straße 2", "land (bare)")
COLORS = ((0, 0, 0), (128, 64, 0), (16, 32, 48))
CSV = "id,name,color\n0,sky,#000000\n1,Straße 2,#804000\n2,land (bare),#102030\n"
RGB = "0 0 0\tsky\n128 64 0\tStraße 2\n16 32 48\t\tland (bare)\n"


@pytest.fixture
def file(tmp_path):
    def write(content):
        content = content if isinstance(content, str | bytes) else json.dumps(content)
        (tmp_path / "table").write_bytes(content.encode() if isinstance(content, str) else content)
        return str(tmp_path / "table")

    return write


SAVED_AS = {
    "clean": lambda text: text,
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "semicolons": lambda text: "sep=;\n" + text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "padded": lambda text: text.replace(",", " , ").replace("\n", " \n"),
    "empty rows": lambda text: "\n" + text.replace("\n", "\n,,\n\n"),
    "empty columns": lambda text: text.replace("\n", ",,\n"),
    "title": lambda text: "Classes of 2024,,\n\n" + text,
    "comment": lambda text: "# made for the survey\n" + text,
    "case": lambda text: text.replace("id,name,color", "Class ID,NAME,Colour"),
}


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("text", [CSV, CSV.split("\n", 1)[1], RGB, "\n".join(NAMES) + "\n"])
def test_tables_as_people_save_them(file, text, saved_as):
    expected = ClassTable(NAMES, (0, 1, 2), COLORS if "0" in text else None)
    assert read_classes(file(SAVED_AS[saved_as](text))) == (expected, None)


@pytest.mark.parametrize(
    "content",
    [
        "name,r,g,b\na,0,0,0\nb,128,64,0",
        'Label;RGB;notes\na;"0,0,0";x\nb;(128, 64, 0);y',
        "class,name,hex\n1.0,b,804000\n0.0,a,000000",
        "Nummer;Klasse;Farbe\n0;a;#000000\n1;b;#804000",
        "0 0 0\ta\tchecked\n1.28e+02 64 0\tb\tto do",
        {"\x1b[1ma\x1b[0m": "#000000", "b\n": "#804000"},
        "#000000 a\n#804000 b",
        "# label:color_rgb:parts:actions\na:0,0,0::\nb:128,64,0::",
        '0 0 0 0 0 0 0 "a"\n1 128 64 0 1 1 1 "b"',
        "0 a 0 0 0 0\n1 b 128 64 0 0",
        {"a": [0, 0, 0], "b": "#804000"},
        {"1": {"Name": "b", "Colour": [128, 64, 0]}, "0": {"Name": "a", "Colour": [0, 0, 0]}},
        {"classes": [{"title": "a", "color": "#000000"}, {"title": "b", "color": "#804000"}], "tags": []},
        ClassTable(("a", "b"), (0, 1), COLORS[:2]).to_json(),
    ],
)
def test_layouts_with_colours(file, content):
    assert read_classes(file(content))[0] == ClassTable(("a", "b"), (0, 1), COLORS[:2])


@pytest.mark.parametrize(
    "content",
    [
        "a,b",
        "name\na\nb",
        "0: a\n1: b",
        "b 1\na 0",
        "b,1\na,0",
        "id name\n0 a\n1 b",
        "name,description\na,the rest\nb,grade 2",
        "Legend\nNotes;Class\nthe rest;a\n;b",
        "name,grey value,notes\nb,1,paved\na,0,",
        "class,meaning\n0,a\n1,b",
        'id,name,"what it\nis"\n0,a,"one\r\n\r\n# two, ""three"""\n1,b,5" wide',
        ["a", "b"],
        {"b": 1, "a": 0},
        {"id2label": {"0": "a", "1": "b"}, "depths": [2, 2]},
        {"labels": {"a": 0, "b": 1}},
    ],
)
def test_layouts_without_colours(file, content):
    assert read_classes(file(content))[0] == ClassTable.of(["a", "b"])


@pytest.mark.parametrize(
    "names",
    [["grade 1", "grade 2"], ["normal", "grade 1", "grade 2"], ["wall", "building, edifice"]],
)
def test_numbers_and_commas_may_be_part_of_names(file, names):
    assert read_classes(file("\n".join(names)))[0] == names


@pytest.mark.parametrize(
    ("spec", "options", "ids", "void"),
    [
        ("3", {}, (0, 1, 2), None),
        ("3", {"ignore": 0}, (1, 2, 3), 0),
        ("3", {"ignore": 2}, (0, 1), 2),
        ("3", {"ignore": 0, "outputs": 3}, (0, 1, 2), 0),
        ("3", {"ignore": 0, "outputs": 7}, (1, 2, 3), 0),
        ("12", {"ignore": 11, "outputs": 11}, tuple(range(11)), 11),
        ("a, Void, b", {}, (0, 2), 1),
        ("a,void,b", {"outputs": 3}, (0, 1, 2), 1),
        ("a,void,b", {"ignore": 255}, (0, 1, 2), 255),
        ("a,b,unlabeled", {}, (0, 1, 2), None),
        ("void,a", {}, (0, 1), None),
        ("__ignore__,_background_,a", {}, (0, 1), -1),
    ],
)
def test_void_is_no_class(spec, options, ids, void):
    table, found = read_classes(spec, **options)
    assert (table.ids, found) == (ids, void)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "2 to 4096 classes"),
        ("id,name\n", "2 to 4096 classes"),
        ("id,name\n0,a\n0,b", "id 0 appears 2 times"),
        ("id,name\n0,a\none,b", "line 3 has the id 'one'"),
        ("id,name\n0,a\n#REF!,b\n2,c", "line 3 has the id '#REF!'"),
        ("id,name\n0,a\n,b", "line 3 has no id"),
        ("name,color\na,#000000\nb,", "line 3 has no colour"),
        ("name,color\na,red\nb,blue", "line 2 has the colour 'red'"),
        ("name,color\na,0,0,0\nb,1,1,1", "line 2 has more cells"),
        ("name,id,trainId\na,7,0\nb,8,1", "both id and trainid"),
        ("name,pixels\na,700\nb,20", "the column 'pixels' holds whole numbers"),
        ("Klasse,Notiz\na,der Rest\nb,Teer", "add a header"),
        ('id,name,note\n0,a,"one\ntwo"\nx,b,', "line 4 has the id 'x'"),
        ("0 0 0 a\n1 1 b\n2 2 2 c", "line 2"),
        ("0 0 0 a\n1 1 300 b", "line 2 has the colour"),
        ("Spring survey\n\na\nb\nc", "may be a title or a class"),
        ('{"a": 0, "a": 1}', "'a' appears twice"),
        ('["a",\n"b",]', "line 2 is not valid JSON"),
        ('[{"x": 1}, {"x": 2}]', "entry 1 is not a class"),
        (CSV.encode("utf-16"), "save it as UTF-8"),
        (CSV.encode("cp1252"), "save it as UTF-8"),
        pytest.param("[" * 17 + "]" * 17, "nested more than 16", id="deep"),
        pytest.param("[" * 200_000, "nested more than 16", id="very deep"),
        pytest.param("a\n" * 10_000, "10,000 rows, and the limit is 4096", id="long"),
        pytest.param("a\n" * 2**20, "larger than 1 MiB", id="large"),
        pytest.param("\n".join(f"c{n}" for n in range(4097)), "got 4097", id="many"),
    ],
)
def test_a_bad_table_is_named_with_its_cause(file, content, message):
    with pytest.raises(InputError, match=f"class table .*table: .*{message}"):
        read_classes(file(content))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("1", "--classes: there must be 2"),
        ("10000000000000", "--classes: there must be 2"),
        ("gone.csv", "No such file"),
    ],
)
def test_a_bad_flag_is_named(spec, message):
    with pytest.raises(InputError, match=message):
        read_classes(spec)


@pytest.mark.parametrize(
    ("name", "count", "void", "some"),
    [
        ("cityscapes", 19, 255, {0: "road", 10: "sky", 13: "car", 18: "bicycle"}),
        ("VOC", 21, 255, {0: "background", 7: "car", 15: "person", 20: "tvmonitor"}),
        ("ade20k", 150, 0, {1: "wall", 13: "person", 21: "car", 45: "chest of drawers", 150: "flag"}),
    ],
)
def test_public_data_sets_are_known_by_name(name, count, void, some):
    table, found = read_classes(name)
    assert (len(table), found) == (count, void)
    assert some.items() <= dict(zip(table.ids, table.names, strict=True)).items()


def test_vocs_colours_are_those_of_its_palette():
    table, _ = read_classes("voc")
    assert [table.colors[id] for id in (1, 15, 20)] == [(128, 0, 0), (192, 128, 128), (0, 64, 128)]
    assert table.void_colors == ((224, 224, 192),)


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("header", ["", "from,to\n", "Raw ID,Train ID\n"])
def test_label_maps_as_people_save_them(file, header, saved_as):
    found = read_label_map(file(SAVED_AS[saved_as](header + "7,0\n8-9,1\n*,void\n")))
    assert found == LabelMap({7: 0, 8: 1, 9: 1}, "void")


def test_label_maps_in_other_layouts(file):
    expected = LabelMap({7: 0, -1: 255})
    assert read_label_map("7=0, -1:255") == expected
    assert read_label_map(file({"7": 0, "-1": 255})) == expected
    assert read_label_map(file("name,trainId,id\nroad,0,7\nplate,255,-1")) == expected


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("7=0,7=1", "maps 7 a second time"),
        ("7=road", "give a class id"),
        ("7=0,8", "'8' is not a raw id and a class id"),
        ("0-999999999=1", "the limit"),
        ("gone.csv", "No such file"),
    ],
)
def test_a_bad_label_map_is_named(spec, message):
    with pytest.raises(InputError, match=message):
        read_label_map(spec)
