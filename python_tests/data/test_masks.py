import numpy as np
import pytest
from PIL import Image

from sat_ext.data import load_data


def stripes(values, height=8):
    return np.tile(np.array(values, np.uint8), (height, 1))


@pytest.fixture
def scenes(write, tmp_path):
    def scenes(values, images="images/{}", masks="masks/{}", root="scenes"):
        for role in ("train", "test"):
            for index in range(2):
                write(f"{root}/{images.format(role)}/{role}{index}.jpg", size=(8, len(values)))
                write(f"{root}/{masks.format(role)}/{role}{index}.png", stripes(values))
        return tmp_path / root

    return scenes


def first_row(splits):
    return splits.test[0][1][0].tolist()


@pytest.mark.parametrize("memory", [0, 2**30])
@pytest.mark.parametrize(
    ("images", "masks", "counts"),
    [
        ("images/{}", "masks/{}", (2, 2)),
        ("{}/Images", "{}/labels", (2, 2)),
        ("images", "annotations", (3, 1)),
    ],
)
def test_layouts(scenes, images, masks, counts, memory):
    splits = load_data(scenes([0, 2, 1, 255], images, masks), memory=memory)
    assert (splits.dense, splits.classes, splits.shape) == (True, 3, (3, 8, 4))
    assert (len(splits.train), len(splits.test)) == counts
    assert first_row(splits) == [0, 2, 1, 255]


def test_another_void_value_becomes_255(scenes):
    root = scenes([0, 10, 11, 3])
    for splits in (load_data(root, void=11), load_data(f"camvid:{root}")):
        assert (splits.classes, first_row(splits)) == (11, [0, 10, 255, 3])
    assert load_data(root).classes == 12
    with pytest.raises(ValueError, match=r"train0\.png: mask value 11 .* set void to 11"):
        load_data(root, classes=11)


def test_camvid_is_known_by_its_folder(scenes):
    splits = load_data(scenes([0, 10, 11, 3], root="CamVid"))
    assert (splits.class_names[3], first_row(splits)) == ("road", [0, 10, 255, 3])


def test_black_and_white_masks_are_two_classes(scenes):
    root = scenes([0, 255, 255, 0])
    assert first_row(load_data(root)) == [0, 1, 1, 0]
    assert first_row(load_data(root, void=255)) == [0, 255, 255, 0]


def test_listed_names_are_matched_to_the_models(scenes):
    root = scenes([0, 1, 1, 255])
    (root / "classes.txt").write_bytes(b"\xef\xbb\xbfsky \r\nroad\r\n\r\n")
    assert load_data(root).class_names == ("sky", "road")
    assert first_row(load_data(root, classes=["car", "road", "sky"])) == [2, 1, 1, 255]


def test_resizing_invents_no_class(scenes):
    assert first_row(load_data(scenes([0, 9]), size=(4, 6))) == [0, 0, 0, 9, 9, 9]


def test_a_missing_or_misfitting_mask_is_named_at_once(scenes, write):
    root = scenes([0, 1])
    write("scenes/images/train/lonely.jpg", size=(8, 2))
    with pytest.raises(ValueError, match=r"lonely\.jpg: the image has no mask"):
        load_data(root, memory=0)
    write("scenes/masks/train/lonely_mask.png", stripes([0, 1, 1]))
    with pytest.raises(ValueError, match=r"lonely_mask\.png: the mask is not the size"):
        load_data(root, memory=0)


def test_cityscapes_maps_to_its_19_classes_at_half_size(write, tmp_path):
    ids = np.repeat([0, 7, 8, 9, 11, 23, 26, 29, 33], 2)
    for role, city in (("train", "ulm"), ("val", "lindau"), ("test", "bonn")):
        stem = f"{role}/{city}/{city}_000001_000019"
        write(f"leftImg8bit/{stem}_leftImg8bit.png", size=(8, 18))
        write(f"gtFine/{stem}_gtFine_labelIds.png", stripes(ids * (role != "test")))
        write(f"gtFine/{stem}_gtFine_color.png", size=(8, 18))
    splits = load_data(tmp_path)
    assert (splits.classes, splits.shape) == (19, (3, 4, 9))
    assert first_row(splits) == [255, 0, 1, 255, 2, 10, 13, 255, 18]
    assert (splits.class_names[13], splits.palette[13]) == ("car", (0, 0, 142))

    write("gtFine/val/lindau/lindau_000001_000019_gtFine_labelIds.png", stripes(ids + 1))
    with pytest.raises(ValueError, match=r"lindau.*labelIds\.png: mask value 34"):
        load_data(f"cityscapes:{tmp_path}")


@pytest.mark.parametrize("classes", [None, 1, 2])
def test_a_one_bit_mask_among_black_and_white_ones(scenes, write, classes):
    root = scenes([0, 255, 255, 0])
    write("scenes/masks/test/test0.png", stripes([0, 1, 1, 0]) > 0)
    splits = load_data(root, classes=classes)
    assert splits.classes == 2 and splits.test.labels[:, 0].tolist() == [[0, 1, 1, 0]] * 2
    write("scenes/masks/test/test0.png", stripes([0, 1, 1, 0]))
    with pytest.raises(ValueError, match=r"test0\.png marks its foreground with 1, and .* 255"):
        load_data(root, classes=classes)


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ([0, 0, 40, 130, 220, 255, 255], {}, "anti-aliased"),
        ([0, 0, 40, 130, 220, 255, 255], {"classes": 2}, "anti-aliased"),
        ([0, 0, 128, 128, 255, 255], {}, r"only the values \[0, 128\]"),
        ([0, 255], {"classes": 3}, "two classes and not 3"),
        ([0, 255], {"void": 0}, "every pixel of every mask is void"),
        ([0, 0], {}, "only one class"),
        ([0, 1, 2, 3], {"classes": 3}, "set first_class to 1; .* set void to 3"),
    ],
)
def test_values_that_are_not_classes_are_refused(scenes, tmp_path, values, options, message):
    masks = np.stack([stripes(values)] * 4)
    np.savez(tmp_path / "set.npz", x=np.arange(masks.size).reshape(masks.shape) % 251, y=masks)
    for path in (scenes(values), tmp_path / "set.npz"):
        with pytest.raises(ValueError, match=message):
            load_data(path, **options)


@pytest.mark.parametrize(
    "options", [{"first_class": 1}, {"first_class": 1, "classes": 3}, {"void": 0, "classes": 3}]
)
def test_classes_may_count_from_1(scenes, options):
    root = scenes([0, 1, 2, 3, 255])
    splits = load_data(root, **options)
    assert (splits.classes, first_row(splits)) == (3, [255, 0, 1, 2, 255])
    assert first_row(load_data(root, void=0)) == [255, 1, 2, 3, 255]


def test_listed_names_begin_with_the_first_class(scenes):
    root = scenes([0, 1, 2, 2])
    (root / "classes.txt").write_text("sky\nroad")
    assert first_row(load_data(root, first_class=1, classes=["road", "sky"])) == [255, 1, 0, 0]
    (root / "classes.txt").write_text("unlabelled\nsky\nroad")
    with pytest.raises(ValueError, match="begin with the name of value 1"):
        load_data(root, first_class=1)


def test_palettes_that_disagree_are_refused(scenes, write):
    root = scenes([0, 1])
    for n, colours in enumerate(([0, 0, 0, 255, 0, 0], [255, 0, 0, 0, 0, 0])):
        mask = Image.fromarray(stripes([0, 1]))
        mask.putpalette(colours)
        write(f"scenes/masks/train/train{n}.png", mask)
    with pytest.raises(ValueError, match=r"train1\.png: palette index 0 has another colour"):
        load_data(root)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_names_in_another_encoding_are_refused(scenes, encoding):
    root = scenes([0, 1])
    (root / "classes.txt").write_text("fond\r\ndégradé\r\n", encoding)
    with pytest.raises(ValueError, match=r"classes\.txt: the text is not UTF-8"):
        load_data(root)


def test_images_or_masks_without_their_other_half_are_named(scenes, write):
    root = scenes([0, 1])
    write("scenes/images/val/0.jpg")
    write("scenes/masks/train/orphan.png", stripes([0, 1]))
    with pytest.warns(UserWarning, match=r"images/val/0\.jpg; masks/train/orphan\.png"):
        load_data(root)


def test_pascal_voc(scenes, write):
    root = scenes([0, 15, 255, 1], "JPEGImages", "SegmentationClass", root="VOC2012")
    write("VOC2012/JPEGImages/boxes_only.jpg")
    with pytest.warns(UserWarning, match="boxes_only"):
        splits = load_data(root)
    assert (splits.dense, len(splits.train), first_row(splits)) == (True, 3, [0, 15, 255, 1])
    assert (splits.classes, splits.class_names[15]) == (21, "person")

    lists = root / "ImageSets/Segmentation"
    lists.mkdir(parents=True)
    for role, names in {"train": "train0", "val": "test0\r\ntest1\r\n", "test": "secret"}.items():
        (lists / f"{role}.txt").write_text(names)
    with pytest.warns(UserWarning, match="2 in JPEGImages/.*SegmentationClass/train1"):
        splits = load_data(root)
    assert (len(splits.train), len(splits.test)) == (1, 2)
    (lists / "train.txt").write_text("train0\nboxes_only")
    with pytest.raises(ValueError, match=r"train\.txt: boxes_only has no mask"):
        load_data(root)
