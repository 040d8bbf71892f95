import pytest

from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.results.by_class import list_classes, record_classes

NAMES = ["liver", "tumour"]
CLASSES = ClassTable(tuple(NAMES), (0, 1), overlap=True)


def test_the_page_above_the_classes_is_not_replaced_once_it_is_edited(tmp_path):
    list_classes(tmp_path, CLASSES, overwrite=False)
    (tmp_path / "report.html").write_text("ours")
    record_classes(tmp_path, NAMES)
    list_classes(tmp_path, CLASSES, overwrite=False)
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(InputError, match="has changed since it was written"):
        list_classes(tmp_path, CLASSES, overwrite=False)
    list_classes(tmp_path, CLASSES, overwrite=True)
