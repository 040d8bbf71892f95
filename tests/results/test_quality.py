import pytest

from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.results.quality import Quality
from seg_uncertainty.results.records import ClassSums, ImageRecord


@pytest.mark.parametrize(
    ("labelled", "areas"), [([60, 40], [6, 4]), ([55, 35], [5.5, 3.5]), ([5, 5], [None] * 2)]
)
def test_a_mask_gives_true_areas_only_if_it_labels_most_of_the_input(labelled, areas):
    sums = ClassSums(pixels=[60, 40], area=[6, 4], true=[labelled] * 3, true_area=[n / 10 for n in labelled])
    columns, rows = Quality(ClassTable.of(2)).add(ImageRecord.model_construct(name="a", sums=sums))
    assert [row["true_area"] for row in rows] == areas
    assert [row["true_pixels"] for row in rows] == labelled and columns["dice"] == 1
