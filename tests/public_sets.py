"""The public data sets, as the flags that a user would give. Paths are relative to the data folder."""

from seg_uncertainty.core.options.data import MaskOptions

SETS = {
    "membrane": {"images": "membrane/image", "masks": "membrane/label", "classes": "2"},
    "kvasir": {"images": "kvasir/images", "masks": "kvasir/masks", "classes": "background,polyp"},
    "magnetic_tile": {"images": "magnetic_tile", "masks": "magnetic_tile", "classes": "2"},
    "dubai": {"images": "dubai", "masks": "dubai", "classes": "dubai/colours.csv"},
    "voc": {"images": "voc/JPEGImages", "masks": "voc/SegmentationClass", "classes": "voc/class_names.txt"},
    "camseq": {
        "images": "camseq/CamSeq01_Raw",
        "masks": "camseq/CamSeq01_Labeled",
        "classes": "camseq/label_colors.txt",
    },
    "cityscapes": {
        "images": "cityscapes/leftImg8bit",
        "masks": "cityscapes/gtFine",
        "mask_pattern": "*_gtFine_labelTrainIds.png",
        "classes": "19",
    },
    "floods_s1": {"images": "floods/S1", "masks": "floods/Labels", "classes": "2"},
    "floods_s2": {"images": "floods/S2", "masks": "floods/Labels", "classes": "2"},
    "hippocampus": {"images": "hippocampus/images", "masks": "hippocampus/labels", "classes": "3"},
}


def options(data, name, **changes):
    given = SETS[name] | changes
    table = {"classes": str(data / given["classes"])} if "/" in given["classes"] else {}
    return given | {"images": data / given["images"], "masks": data / given["masks"]} | table


def settings(data, name, **changes):
    return MaskOptions(**options(data, name, **changes))
