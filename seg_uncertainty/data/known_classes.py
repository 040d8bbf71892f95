"""The classes of public data sets that `--classes` knows by name, with the ids of their published masks."""

from seg_uncertainty.core.classes import Color
from seg_uncertainty.data.class_rows import ClassRow

# The 19 classes that the benchmark scores, in the order of their training ids: raw id and colour.
_CITYSCAPES: dict[str, tuple[int, Color]] = {
    "road": (7, (128, 64, 128)),
    "sidewalk": (8, (244, 35, 232)),
    "building": (11, (70, 70, 70)),
    "wall": (12, (102, 102, 156)),
    "fence": (13, (190, 153, 153)),
    "pole": (17, (153, 153, 153)),
    "traffic light": (19, (250, 170, 30)),
    "traffic sign": (20, (220, 220, 0)),
    "vegetation": (21, (107, 142, 35)),
    "terrain": (22, (152, 251, 152)),
    "sky": (23, (70, 130, 180)),
    "person": (24, (220, 20, 60)),
    "rider": (25, (255, 0, 0)),
    "car": (26, (0, 0, 142)),
    "truck": (27, (0, 0, 70)),
    "bus": (28, (0, 60, 100)),
    "train": (31, (0, 80, 100)),
    "motorcycle": (32, (0, 0, 230)),
    "bicycle": (33, (119, 11, 32)),
}
CITYSCAPES_RAW_IDS = tuple(raw for raw, _ in _CITYSCAPES.values())

_VOC = """
background, aeroplane, bicycle, bird, boat, bottle, bus, car, cat, chair, cow, diningtable, dog, horse,
motorbike, person, pottedplant, sheep, sofa, train, tvmonitor
"""

# The scene parsing benchmark. Its masks count these from 1, and leave 0 for all else.
_ADE20K = """
wall, building, sky, floor, tree, ceiling, road, bed, windowpane, grass, cabinet, sidewalk, person,
earth, door, table, mountain, plant, curtain, chair, car, water, painting, sofa, shelf, house, sea,
mirror, rug, field, armchair, seat, fence, desk, rock, wardrobe, lamp, bathtub, railing, cushion, base,
box, column, signboard, chest of drawers, counter, sand, sink, skyscraper, fireplace, refrigerator,
grandstand, path, stairs, runway, case, pool table, pillow, screen door, stairway, river, bridge,
bookcase, blind, coffee table, toilet, flower, book, hill, bench, countertop, stove, palm,
kitchen island, computer, swivel chair, boat, bar, arcade machine, hovel, bus, towel, light, truck,
tower, chandelier, awning, streetlight, booth, television receiver, airplane, dirt track, apparel, pole,
land, bannister, escalator, ottoman, bottle, buffet, poster, stage, van, ship, fountain, conveyer belt,
canopy, washer, plaything, swimming pool, stool, barrel, basket, waterfall, tent, bag, minibike, cradle,
oven, ball, food, step, tank, trade name, microwave, pot, animal, bicycle, lake, dishwasher, screen,
blanket, sculpture, hood, sconce, vase, traffic light, tray, ashcan, fan, pier, crt screen, plate,
monitor, bulletin board, shower, radiator, glass, clock, flag
"""


def _rows(names: str) -> list[ClassRow]:
    return [ClassRow(name.strip(), name.strip(), id) for id, name in enumerate(names.split(","))]


def _voc_color(id: int) -> Color:
    """The bits of the id are dealt to red, green and blue in turn, from their highest bit down."""
    channels = [0, 0, 0]
    for bit in range(8):
        if id >> bit & 1:
            channels[bit % 3] += 128 >> bit // 3
    return channels[0], channels[1], channels[2]


KNOWN_CLASSES: dict[str, list[ClassRow]] = {
    "cityscapes": [
        *(ClassRow(name, name, id, color) for id, (name, (_, color)) in enumerate(_CITYSCAPES.items())),
        ClassRow("void", "void", 255, (0, 0, 0)),
    ],
    "voc": [
        *(row._replace(color=_voc_color(id)) for id, row in enumerate(_rows(_VOC))),
        ClassRow("void", "void", 255, _voc_color(255)),
    ],
    "ade20k": _rows(f"void, {_ADE20K}"),
}
