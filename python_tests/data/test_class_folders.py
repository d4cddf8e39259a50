import shutil

import numpy as np
import pytest
import torch

from sat_ext.class_names import imagenet_classes
from sat_ext.data import TensorSplit, display_names, load_data


@pytest.fixture
def folders(write, tmp_path):
    """Fill each folder with images whose first pixel is the folder's level."""

    def folders(levels, count=2):
        for folder, level in levels.items():
            for index in range(count):
                write(f"{folder}/{index}.png", level=level)
        return tmp_path

    return folders


def labels_by_level(*splits):
    return {(int(x[0, 0, 0] * 255 + 0.5), int(y)) for split in splits for x, y in split}


def contents(split):
    return {x.numpy().tobytes() for x, _ in split}


def test_a_held_out_split_is_stratified_seeded_and_disjoint(folders):
    root = folders({"cat": 0, "dog": 1, "eel": 2}, count=10)
    splits = load_data(root)
    assert splits.class_names == ("cat", "dog", "eel")
    assert splits.test.labels.bincount().tolist() == [2, 2, 2]
    assert len(contents(splits.train) | contents(splits.test)) == 30
    assert len(splits.train) == 24
    assert contents(load_data(root, classes=["eel", "dog", "cat"]).test) == contents(splits.test)
    assert contents(load_data(root, split_seed=1).test) != contents(splits.test)
    tuning = load_data(root, validation=True)
    assert contents(tuning.train) | contents(tuning.test) == contents(splits.train)


def test_classes_of_one_image_still_split_in_the_share_asked(folders):
    splits = load_data(folders({f"c{n}": n for n in range(10)}, count=1), held_out=0.5)
    assert (len(splits.train), len(splits.test)) == (5, 5)


def test_classes_that_differ_between_splits_are_labelled_by_name(folders):
    levels = {"train/cat": 0, "train/dog": 1, "train/eel": 2, "Test/Eel": 2, "Test/fox": 3}
    splits = load_data(folders(levels))
    assert splits.class_names == ("cat", "dog", "eel", "fox")
    assert labels_by_level(splits.test) == {(2, 2), (3, 3)}


def test_val_is_the_test_split_only_when_asked_or_alone(folders):
    roles = {"training_set": 0, "val": 1, "test": 2}
    root = folders({f"{role}/{name}": level for role, level in roles.items() for name in "ab"})
    assert labels_by_level(load_data(root).test) == {(2, 0), (2, 1)}
    assert labels_by_level(load_data(root, validation=True).test) == {(1, 0), (1, 1)}
    shutil.rmtree(root / "test")
    assert labels_by_level(load_data(root).test) == {(1, 0), (1, 1)}


def test_a_class_may_be_called_train(folders):
    assert load_data(folders({"bus": 0, "train": 1})).class_names == ("bus", "train")


@pytest.mark.parametrize(
    ("levels", "classes", "expected"),
    [
        ({"dog": 1, "Sea_Lion": 2}, ["sea lion", "cat", "dog"], {(1, 2), (2, 0)}),
        ({"n01443537": 1, "n15075141": 2}, 1000, {(1, 1), (2, 999)}),
        ({"goldfish": 1, "toilet_tissue": 2}, imagenet_classes(), {(1, 1), (2, 999)}),
        ({"2": 1, "10": 2}, 11, {(1, 2), (2, 10)}),
        ({"2": 1, "10": 2}, None, {(1, 0), (2, 1)}),
    ],
)
def test_labels_follow_the_models_classes(folders, levels, classes, expected):
    splits = load_data(folders(levels), classes=classes)
    assert labels_by_level(splits.train, splits.test) == expected


def test_labels_are_never_silently_positions(folders):
    root = folders({"cat": 0, "dogs": 1})
    with pytest.raises(ValueError, match=r"'dogs' is not one of.*nearest is 'dog'"):
        load_data(root, classes=["cat", "dog"])
    with pytest.raises(ValueError, match="2 named classes and the model 10 unnamed"):
        load_data(root, classes=10)
    with pytest.warns(UserWarning, match="sorted order"):
        assert load_data(root, classes=2).class_names == ("cat", "dogs")


def test_two_folders_never_merge_into_one_class(folders):
    with pytest.raises(ValueError, match="'sea-lion' is not one of"):
        load_data(folders({"sea lion": 0, "sea-lion": 1}), classes=["sea lion", "cat"])


def test_the_imagenet_subset_keeps_its_200_labels(folders):
    root = folders({"n01440764": 9, "n01443537": 1, "n12267677": 2})
    splits = load_data(f"imagenet200:{root}")
    assert splits.classes == 200
    assert labels_by_level(splits.train, splits.test) == {(1, 0), (2, 199)}
    assert display_names(splits.class_names)[::199] == ("goldfish", "acorn")


def test_a_copy_of_a_test_image_is_not_trained_on(folders):
    root = folders({"train/a": 0, "train/b": 1, "test/a": 0})
    shutil.copy(root / "test/a/0.png", root / "train/b/copy.png")
    with pytest.warns(UserWarning, match="left out 1 training images"):
        splits = load_data(root)
    assert len(splits.train) == 4
    assert contents(splits.train).isdisjoint(contents(splits.test))


def test_clutter_is_skipped_and_mixed_sizes_are_fitted(folders, write):
    root = folders({"a": 0, "b": 1})
    write("a/big.JPG", size=(300, 400))
    write("b/deeper/grey.png", np.zeros((20, 10), np.uint8))
    for name in ("a/.DS_Store", "a/._0.png", "a/Thumbs.db", "__MACOSX/a/0.png", ".cache/0.png"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"not an image")
    (root / "a/loop").symlink_to(root)
    splits = load_data(root)
    assert (splits.class_names, splits.shape) == (("a", "b"), (3, 224, 224))
    assert len(splits.train) + len(splits.test) == 6
    assert load_data(root, size=(6, 4), channels=1).test[0][0].shape == (1, 6, 4)


def test_files_too_large_for_memory_give_the_same_examples(folders):
    root = folders({"a": 0, "b": 1}, count=4)
    held, lazy = load_data(root).train, load_data(root, memory=0).train
    assert isinstance(held, TensorSplit)
    assert not isinstance(lazy, TensorSplit)
    torch.testing.assert_close(list(lazy), list(held), rtol=0, atol=0)
    torch.testing.assert_close(list(lazy.subset(torch.tensor([3, 1]))), [held[3], held[1]])


def test_a_flat_folder_is_unlabelled(folders):
    splits = load_data(folders({".": 0}, count=5))
    assert not splits.labelled
    assert splits.train.labels.tolist() == [-1] * 4


@pytest.mark.parametrize(
    ("levels", "message"),
    [
        ({}, "holds no images"),
        ({"photos": 0}, "only one class folder"),
        ({"train/a": 0, "train/b": 0, "val/images": 0}, "no class folder in common"),
        ({"train/a": 0, "train/b": 0, "eval/a": 0}, "eval: cannot tell"),
    ],
)
def test_folders_that_make_no_sense_are_refused(folders, levels, message):
    with pytest.raises(ValueError, match=message):
        load_data(folders(levels))


def test_a_mistyped_name_lists_the_known_ones():
    with pytest.raises(FileNotFoundError, match=r"cifar-10: no such.*cifar10"):
        load_data("cifar-10")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("train1/a train1/b train2/a train2/b", "both train1 and train2"),
        ("train/a train/b val/a validation/a", "both val and validation"),
        ("imgs gt", "imgs cannot be taken for a class"),
        ("JPEGImages Annotations", "JPEGImages cannot be taken"),
        ("seg_train/a seg_test/a seg_pred", "seg_test and seg_train cannot be taken"),
        ("train test extra", "test and train cannot be taken"),
        ("VOC2007/SegmentationClass VOC2012/SegmentationClass", "one folder down"),
    ],
)
def test_the_folders_of_another_layout_are_not_classes(folders, names, message):
    with pytest.raises(ValueError, match=message):
        load_data(folders(dict.fromkeys(names.split(), 0)))


@pytest.mark.parametrize("option", [{"label_column": "folder"}, {"classes": ["images", "text"]}])
def test_odd_class_names_can_be_vouched_for(folders, option):
    splits = load_data(folders({"images": 0, "text": 1}), **option)
    assert labels_by_level(splits.train, splits.test) == {(0, 0), (1, 1)}


def test_splits_without_a_table_have_no_labels(folders):
    splits = load_data(folders({"train_images": 0, "test_images": 1}))
    assert labels_by_level(splits.train) == {(0, -1)} and labels_by_level(splits.test) == {(1, -1)}


def test_whatever_is_left_out_is_named(folders):
    root = folders(dict.fromkeys(["train/a", "train/b", "val/a", "test", "train_extra/a"], 0))
    (root / "more").symlink_to(root / "unmounted")
    for name in ("train/a/scan.dcm", "README.md", "val/Thumbs.db"):
        (root / name).write_text("no image")
    with pytest.warns(UserWarning, match="left out files"):
        (text,) = load_data(root).notices
    assert set(text.partition(": ")[2].split("; ")) == {
        "2 in test/, such as test/0.png",
        "2 in train_extra/, such as train_extra/a/0.png",
        "more (a dangling link)",
        "train/a/scan.dcm",
    }


@pytest.mark.parametrize("mark", ["sat_ext.json", "perturbation.safetensors"])
def test_a_commands_output_within_the_data_changes_nothing(folders, mark):
    root = folders({"cat": 0, "dog": 1})
    before = load_data(root)
    folders({"runs/a": 9, "runs/b/report-figures": 9, "cat/out": 9})
    for folder in ("runs/a", "cat/out"):
        (root / folder / mark).touch()
    after = load_data(root)
    assert after.describe() == before.describe() and contents(after.train) == contents(before.train)


@pytest.mark.parametrize("numbers", [range(12), range(1, 11), range(2, 12)])
def test_the_order_of_numbered_folders_is_asked_for(folders, numbers):
    root, count = folders({str(n): n for n in numbers}), 10 if numbers[0] == 1 else 12
    everything = list(numbers if len(numbers) == count else range(count))
    with pytest.raises(ValueError, match="class_order"):
        load_data(root, classes=count)
    for order, outputs in {"numeric": everything, "text": sorted(everything, key=str)}.items():
        splits = load_data(root, classes=count, class_order=order)
        assert labels_by_level(splits.train, splits.test) == {
            (n, outputs.index(n)) for n in numbers
        }
    trained = load_data(root)
    assert load_data(root, classes=trained.class_names).test.labels.equal(trained.test.labels)


def test_one_output_is_two_classes(folders):
    splits = load_data(folders({"0": 0, "1": 1}), classes=1)
    assert labels_by_level(splits.train, splits.test) == {(0, 0), (1, 1)}


def test_a_class_that_only_the_test_split_has_is_named(write, tmp_path):
    for name in ("train/bag", "train/boot", "test/bag", "test/boots"):
        write(f"{name}/0.png")
    with pytest.raises(ValueError, match=r"boots: the training split has no such class.*boot"):
        load_data(tmp_path)
    (tmp_path / "test/boots").rename(tmp_path / "test/hat")
    with pytest.warns(UserWarning, match="no training image, such as hat"):
        assert load_data(tmp_path).class_names == ("bag", "boot", "hat")
