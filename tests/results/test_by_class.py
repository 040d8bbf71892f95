import pytest

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.results.by_class import list_classes, record_classes

NAMES = ["liver", "tumour"]


def test_the_page_above_the_classes_is_not_replaced_once_it_is_edited(tmp_path):
    list_classes(tmp_path, NAMES, overwrite=False)
    (tmp_path / "report.html").write_text("ours")
    record_classes(tmp_path, NAMES)
    list_classes(tmp_path, NAMES, overwrite=False)
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(InputError, match="has changed since it was written"):
        list_classes(tmp_path, NAMES, overwrite=False)
    list_classes(tmp_path, NAMES, overwrite=True)
