import numpy as np
import pytest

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
