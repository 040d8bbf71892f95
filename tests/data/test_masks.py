import pickle

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.errors import InputError, SegUncertaintyWarning
from seg_uncertainty.core.options.data import MaskOptions
from seg_uncertainty.data.masks import MaskDecoder, decide_masks
from tests.data.reading import decide, noise, user_ids, with_palette

pytestmark = pytest.mark.filterwarnings("error")

IDS = (np.arange(32 * 48).reshape(32, 48) // 512).astype(np.uint8)
DISC = cv2.circle(np.zeros((32, 48), np.uint8), (24, 16), 10, 1, -1)
COLORS = np.array([(0, 0, 0), (200, 0, 0), (0, 0, 200), (9, 9, 9)], np.uint8)
TABLE = "0 0 0 ground\n200 0 0 red\n0 0 200 blue\n"


@pytest.fixture
def saved(tmp_path):
    """Save masks beside blank images, and return the items and the decoder."""

    def save(*masks, classes="3", extension="png", **options):
        for folder in "im":
            (tmp_path / folder).mkdir(exist_ok=True)
        for number, mask in enumerate(masks):
            mask = Image.fromarray(mask) if isinstance(mask, np.ndarray) else mask
            mask.save(tmp_path / "m" / f"{number}.{extension}")
            Image.new("L", mask.size).save(tmp_path / "i" / f"{number}.png")
        if "\n" in classes:
            (tmp_path / "classes.txt").write_text(classes)
            classes = str(tmp_path / "classes.txt")
        return decide(MaskOptions(images=tmp_path / "i", masks=tmp_path / "m", classes=classes, **options))

    return save


def assert_reads(decided, encoding, *expected):
    items, decoder = decided
    assert decoder.encoding == encoding
    for item, labels in zip(items, expected, strict=True):
        np.testing.assert_array_equal(user_ids(decoder, item), labels)


def with_corner(mask, value, rows=1):
    mask = mask.astype(int if np.min(value) < 0 else mask.dtype)
    mask[:rows, :4] = value
    return mask


@pytest.mark.parametrize("extension", ["png", "gif", "bmp", "tif"])
@pytest.mark.parametrize("classes", ["3", "1 2 3 a\n4 5 6 b\n0 0 0 c\n", TABLE])
def test_a_palette_gives_indices(saved, extension, classes):
    assert_reads(saved(with_palette(IDS, COLORS), classes=classes, extension=extension), "ids", IDS)


def test_a_palette_gives_colours_when_the_table_has_them(saved):
    palette = np.full((256, 3), 224)
    palette[:3] = COLORS[2::-1]
    decided = saved(with_palette(with_corner(2 - IDS, 255, 8), palette), classes=TABLE)
    assert_reads(decided, "colors", with_corner(IDS, -1, 8))


def test_palettes_that_differ_between_files_need_colours(saved):
    masks = with_palette(IDS, COLORS), with_palette(2 - IDS, COLORS[2::-1])
    assert_reads(saved(*masks, classes=TABLE), "colors", IDS, IDS)
    assert_reads(saved(*masks, mask_encoding="ids"), "ids", IDS, 2 - IDS)
    with pytest.raises(InputError, match=r"#C80000 \(1,024 pixels\).*differ from file to file"):
        saved(*masks)


def test_a_grey_gif_gives_the_ids_that_were_saved(saved):
    assert_reads(saved(IDS * 3, IDS // 2 * 6, classes="7", extension="gif"), "ids", IDS * 3, IDS // 2 * 6)


@pytest.mark.parametrize(
    ("mask", "extension"),
    [
        (DISC * 255, "png"),
        (DISC * 255, "gif"),
        (DISC * 255, "jpg"),
        (DISC > 0, "png"),
        (DISC > 0, "tif"),
        (DISC > 0, "bmp"),
        (DISC * np.uint16(65535), "png"),
        (DISC * np.float32(255), "tif"),
        (np.dstack([DISC * 255] * 3), "png"),
        (np.dstack([DISC * 255] * 3), "jpg"),
        (np.dstack([DISC * 0 + 255] * 3 + [DISC * 255]), "png"),
        (np.dstack([DISC * 0] * 3 + [DISC * 255]), "png"),
        (COLORS[DISC], "png"),
        (with_palette(1 - DISC, [(255, 255, 255), (0, 0, 0)]), "png"),
    ],
)
def test_two_classes_in_black_and_white(saved, mask, extension):
    decided = saved(mask, np.zeros_like(DISC), classes="2", extension=extension)
    assert_reads(decided, "binary", DISC, 0 * DISC)
    assert (decided[1].classes.ids, decided[1].ignore) == ((0, 1), None)


@pytest.mark.parametrize(("top", "dtype"), [(255, np.uint8), (1, np.float32)])
def test_soft_edges_are_cut_at_half(saved, top, dtype):
    soft = (cv2.GaussianBlur(DISC.astype(float), (0, 0), 1.5).round(6) * top).astype(dtype)
    assert_reads(saved(soft, classes="2", extension="tif"), "binary", soft > top / 2)


@pytest.mark.parametrize("mask", [IDS * 127 + IDS // 2, with_corner(IDS, 255, 32), noise(32, 48)])
def test_more_classes_are_not_mistaken_for_soft_edges(saved, mask):
    with pytest.raises(InputError, match="outside the class ids 0 to 1"):
        saved(mask, classes="2")


SHADED = np.linspace(0, 255, DISC.size).reshape(DISC.shape)


@pytest.mark.parametrize(
    ("photo", "extension"),
    [
        (SHADED.astype(np.uint8), "jpg"),
        (SHADED.astype(np.uint8), "png"),
        (np.dstack([SHADED, SHADED / 2, SHADED / 3]).astype(np.uint8), "jpg"),
        (np.dstack([SHADED, SHADED / 2, SHADED / 3]).astype(np.uint8), "png"),
        (SHADED.astype(np.float32) / 255, "tif"),
    ],
)
def test_photographs_are_not_taken_for_masks(saved, photo, extension):
    with pytest.raises(InputError, match="swap --images and --masks"):
        saved(photo, classes="2", extension=extension)
    assert saved(photo, classes="2", extension=extension, mask_encoding="binary")[1].encoding == "binary"


def test_one_photograph_among_binary_masks_fails_alone(saved):
    items, decoder = saved(DISC * 255, DISC * 255, SHADED.astype(np.uint8), classes="2", extension="jpg")
    assert_reads((items[:2], decoder), "binary", DISC, DISC)
    with pytest.raises(InputError, match=r"2\.jpg looks more like a photograph"):
        user_ids(decoder, items[2])


def test_the_encoding_can_be_forced(saved):
    assert_reads(saved(DISC * 38, classes="2", mask_encoding="binary"), "binary", DISC)
    assert_reads(saved(DISC * 255, classes="2", mask_encoding="ids"), "ids", -DISC.astype(int))
    with pytest.raises(InputError, match="binary needs two classes"):
        saved(DISC, mask_encoding="binary")


def test_255_is_void_where_any_mask_shows_that_it_is_not_foreground(saved):
    decided = saved(with_corner(DISC, 255), with_corner(0 * DISC, 255), classes="2")
    assert_reads(decided, "ids", with_corner(DISC, -1), with_corner(0 * DISC, -1))
    assert decided[1].description == "masks hold class ids; 255 is void"


@pytest.mark.parametrize("ones", [DISC, np.dstack([DISC] * 3), with_palette(DISC, COLORS)])
def test_a_mix_of_1_and_255_is_refused_until_255_is_explained(saved, ones):
    with pytest.raises(InputError, match=r"others only 0 and 255, such as .*1\.png"):
        saved(ones, DISC * 255, classes="2")
    assert_reads(saved(ones, DISC * 255, classes="2", label_map="255=1,*=keep"), "ids", DISC, DISC)
    assert_reads(saved(ones, DISC * 255, classes="2", ignore=255), "ids", DISC, -DISC.astype(int))


def test_one_bit_is_never_void(saved):
    assert_reads(saved(DISC, DISC > 0, classes="2"), "ids", DISC, DISC)


def test_black_and_white_masks_of_more_classes_are_refused(saved):
    with pytest.raises(InputError, match="the masks hold only 0 and 255"):
        saved(DISC * 255)


@pytest.mark.parametrize(
    "mask", [IDS, np.dstack([IDS] * 3), with_palette(2 - IDS, [[2] * 3, [1] * 3, [0] * 3])]
)
@pytest.mark.parametrize("table", ["1 1 1 a\n2 2 2 b\n3 3 3 c\n", "1 1 1 a\n2 2 2 b\n"])
def test_a_table_of_greys_from_1_leaves_black_unlabelled(saved, mask, table):
    assert_reads(saved(mask, classes=table), "colors", IDS.astype(int) - 1)


def test_a_checkpoints_void_255_gives_way_to_foreground_but_the_flag_is_questioned(saved, tmp_path):
    items, _ = saved(DISC * 255, classes="2")
    decoder = decide_masks(items, MaskOptions(images=tmp_path, masks=tmp_path), ClassTable.of(2), 255)
    assert_reads((items, decoder), "binary", DISC)
    with pytest.raises(InputError, match="--ignore 255 would leave no foreground"):
        saved(DISC * 255, classes="2", ignore=255)


def test_a_table_that_names_0_and_255_keeps_those_ids(saved):
    assert_reads(saved(DISC * 255, classes="0,cell\n255,wall\n"), "binary", DISC * 255)
    assert_reads(saved(DISC * 255, classes="255 255 255 cell\n0 0 0 wall\n"), "colors", 1 - DISC)


def test_colours_are_decoded_by_the_table(saved):
    decided = saved(COLORS[IDS], COLORS[0 * IDS], classes=TABLE.replace("ground", "void"))
    assert_reads(decided, "colors", np.where(IDS, IDS.astype(int), -1), np.full(IDS.shape, -1))


def test_grey_levels_may_be_the_tables_colours(saved):
    assert_reads(saved(IDS * 100, classes="0 0 0 a\n100 100 100 b\n200 200 200 c\n"), "colors", IDS)


def test_ids_may_be_saved_in_three_channels(saved):
    assert_reads(saved(np.dstack([IDS] * 3), classes=TABLE), "ids", IDS)


def test_unknown_colours_are_void_below_one_percent_and_an_error_above(saved):
    with pytest.warns(SegUncertaintyWarning, match=r"0.78% .* #090909 \(12 pixels\), as in .*0.png"):
        decided = saved(COLORS[with_corner(IDS, 3, 3)], classes=TABLE)
    assert_reads(decided, "colors", with_corner(IDS, -1, 3))
    with pytest.raises(InputError, match=r"1.04% .* #090909 \(16 pixels\)"):
        saved(COLORS[with_corner(IDS, 3, 4)], classes=TABLE)


def test_a_rare_unknown_colour_that_may_be_a_class_is_refused(saved):
    ids = np.zeros((200, 200), np.uint8)
    ids[:20, :20], ids[50:70, :20], ids[100:112, :12] = 1, 2, 3
    with pytest.raises(InputError, match=r"0.36% .* #090909 \(144 pixels\)"):
        saved(COLORS[ids], classes=TABLE)  # a seventh of the foreground
    assert_reads(saved(COLORS[ids], classes=TABLE + "9 9 9 void\n"), "colors", np.int8([0, 1, 2, -1])[ids])
    ids[150:] = 1
    with pytest.warns(SegUncertaintyWarning, match="count as void"):
        saved(COLORS[ids], classes=TABLE)
    with pytest.raises(InputError, match="#090909"):
        saved(COLORS[ids], classes=TABLE + "9 9 90 mistyped\n")


def test_colours_need_a_table_that_tells_them_apart(saved):
    with pytest.raises(InputError, match=r"colours #000000 \(512 pixels\).*a colour for each class"):
        saved(COLORS[IDS])
    with pytest.raises(InputError, match="gives #C80000 to two classes"):
        saved(COLORS[IDS], classes=TABLE + "200 0 0 rust\n")


@pytest.mark.parametrize(("void", "ignore"), [(255, None), (-1, None), (11, 11), (255, 11), (-100, -100)])
def test_void_labels(saved, void, ignore):
    masks = with_corner(IDS.astype(np.int32), void).astype(np.int32), np.full(IDS.shape, void, np.int32)
    decided = saved(*masks, extension="tif", ignore=ignore)
    assert_reads(decided, "ids", with_corner(IDS, -1), np.full(IDS.shape, -1))
    assert decided[1].ignore == (ignore or void)


def test_void_may_be_0_and_ids_may_have_gaps(saved):
    decided = saved(IDS * 5, classes="id,name\n10,b\n0,nothing\n5,a\n", ignore=0)
    assert_reads(decided, "ids", np.array([-1, 5, 10])[IDS])
    assert decided[1].classes.ids == (5, 10)


def test_with_more_than_256_classes_255_is_one_of_them(saved):
    ids = (np.arange(32 * 48).reshape(32, 48) % 300).astype(np.uint16)
    assert_reads(saved(ids, classes="300"), "ids", ids)


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (with_corner(IDS, 7), r"2\.png holds 7 \(4 pixels\), outside the class ids 0 to 2; add --ignore 7"),
        (noise(32, 48, 3), r"2\.png holds the colours #"),
    ],
)
def test_one_odd_mask_fails_alone(saved, odd, message):
    items, decoder = saved(IDS, IDS, odd)
    assert_reads((items[:2], decoder), "ids", IDS, IDS)
    with pytest.raises(InputError, match=message):
        user_ids(decoder, items[2])


def test_a_damaged_mask_does_not_stop_the_decision(saved):
    items, _ = saved(IDS, IDS)
    items[1].mask.write_bytes(items[1].mask.read_bytes()[:60])
    items, decoder = saved(IDS)
    assert_reads((items[:1], decoder), "ids", IDS)
    with pytest.raises(InputError, match=r"1\.png is damaged"):
        user_ids(decoder, items[1])


def test_a_mask_of_another_size_gives_both(saved):
    (item,), decoder = saved(IDS)
    with pytest.raises(InputError, match="is 48×32 and its image 50×40"), decoder.open(item.mask, (40, 50)):
        pass


def test_a_mask_lines_up_with_an_image_turned_by_exif(saved):
    (item,), decoder = saved(IDS)
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(np.rot90(IDS)).save(item.image, exif=exif)
    np.testing.assert_array_equal(user_ids(decoder, item), IDS)


def test_one_channel_for_each_class_is_refused(saved):
    (item,), decoder = saved(IDS)
    tifffile.imwrite(
        item.mask, np.eye(5, dtype=np.uint8)[IDS], photometric="minisblack", planarconfig="contig"
    )
    with pytest.raises(InputError, match=r"5 channels.*argmax"):
        user_ids(decoder, item)


def test_a_label_map_turns_raw_ids(saved):
    assert_reads(saved(IDS + 7, label_map="7=2,8=0,*=void"), "ids", np.array([2, 0, -1])[IDS])
    assert_reads(saved(noise(32, 48), classes="2", label_map="0=0,*=1"), "ids", noise(32, 48) > 0)
    with pytest.raises(InputError, match=r"holds 2 .*add \*=void"):
        saved(IDS, label_map="0=1,1=0")


def test_the_decision_travels_and_does_not_depend_on_the_number_of_masks(saved):
    items, decoder = saved(COLORS[IDS], classes=TABLE)
    assert_reads((items, pickle.loads(pickle.dumps(decoder))), "colors", IDS)
    assert saved(COLORS[IDS], COLORS[0 * IDS], classes=TABLE)[1].to_json() == decoder.to_json()


@given(arrays(np.uint8, (6, 7), elements=st.sampled_from([0, 4, 9, 255])), st.slices(6), st.slices(7))
def test_any_window_is_a_lookup_of_its_pixels(tmp_path_factory, stored, rows, columns):
    Image.fromarray(stored).save(path := tmp_path_factory.getbasetemp() / "window.png")
    expected = np.select([stored == 0, stored == 4, stored == 9], [0, 1, 2], -1)
    with MaskDecoder("ids", ClassTable.of({0: "a", 4: "b", 9: "c"})).open(path, (6, 7)) as mask:
        np.testing.assert_array_equal(mask.read((rows, columns)), expected[rows, columns])


@pytest.mark.parametrize(("mask", "classes"), [(DISC, "2"), (DISC * 4, "11"), (DISC * 2, "3")])
def test_ids_saved_as_jpeg_are_refused(saved, mask, classes):
    with pytest.raises(InputError, match=r"JPEG compression .*1\.jpg; .*--mask-encoding ids"):
        saved(0 * DISC, mask, classes=classes, extension="jpg")
