import numpy as np
import pytest
import torch

from sat_ext.data import archives, load_data

X = np.random.default_rng(0).integers(0, 256, (20, 6, 5, 3), np.uint8)
Y = np.arange(20) % 4


@pytest.fixture
def npz(tmp_path):
    def npz(**contents):
        np.savez_compressed(tmp_path / "set.npz", **contents)
        return tmp_path / "set.npz"

    return npz


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (X, Y),
        (X.transpose(0, 3, 1, 2), Y[:, None].astype(np.uint8)),
        (X / 255, np.eye(4)[Y]),
        (X.astype(np.float32), Y.astype(np.float32)),
        (np.asfortranarray(X.astype(">i4")), Y.astype(">i2")),
    ],
)
@pytest.mark.parametrize(
    "keys", ["x_train y_train x_test y_test", "train_images train_labels X_val Y_val"]
)
def test_arrays_as_people_save_them(npz, x, y, keys):
    splits = load_data(
        npz(**dict(zip(keys.split(), (x[:15], y[:15], x[15:], y[15:]), strict=True)))
    )
    assert np.array_equal(splits.train.images.permute(0, 2, 3, 1), X[:15])
    assert splits.test.labels.tolist() == Y[15:].tolist()
    assert (splits.classes, splits.dense, splits.test.labels.dtype) == (4, False, torch.int64)


def test_one_pair_of_arrays_is_divided_by_class(npz):
    splits = load_data(npz(x=X[..., 0], y=Y))
    assert splits.shape == (1, 6, 5)
    assert sorted(splits.test.labels.tolist()) == [0, 1, 2, 3]
    label_of = {x[..., 0].tobytes(): y for x, y in zip(X, Y, strict=True)}
    for split in (splits.train, splits.test):
        for image, label in zip(split.images, split.labels, strict=True):
            assert label_of.pop(image.numpy().tobytes()) == label
    assert not label_of


def test_test_images_are_taken_out_of_the_training_arrays(npz):
    with pytest.warns(UserWarning, match="left out 5"):
        splits = load_data(npz(x_train=X, y_train=Y, x_test=X[15:], y_test=Y[15:]))
    assert np.array_equal(splits.train.images.permute(0, 2, 3, 1), X[:15])


def test_names_are_matched_and_numbers_are_kept(npz):
    data = {"x_train": X[4:], "y_train": Y[4:], "x_test": X[:4], "y_test": Y[:4]}
    assert load_data(npz(**data), classes=list("edcba")).test.labels.tolist() == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="label 3, but the model has 3 classes"):
        load_data(npz(**data), classes=3)
    named = npz(**data, class_names=list("abcd"))
    assert load_data(named, classes=list("edcba")).test.labels.tolist() == [4, 3, 2, 1]


@pytest.mark.parametrize("void", [-1, 3])
def test_dense_labels(npz, void):
    masks = np.broadcast_to([0, 1, 2, void, 0], (20, 1, 6, 5))
    splits = load_data(npz(images=X, masks=masks), void=void, size=(6, 10))
    assert (splits.dense, splits.classes) == (True, 3)
    assert splits.test[0][1][0].tolist() == [0, 0, 1, 1, 2, 2, 255, 255, 0, 0]


@pytest.mark.parametrize("memory", [0, 2**30])
def test_grey_arrays_are_brought_to_a_models_input(npz, memory):
    flat = np.arange(20, dtype=np.uint8).repeat(16).reshape(20, 4, 4)
    splits = load_data(npz(x=flat, y=np.arange(20)), size=8, channels=3, memory=memory)
    for x, y in splits.train:
        assert torch.equal(x, (y / 255).expand(3, 8, 8))


def test_images_without_labels(npz):
    splits = load_data(npz(x=X), classes=10)
    assert (splits.labelled, splits.test.labels.tolist()) == (False, [-1] * 4)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"arr_0": X}, "needs arrays named x_train.*arr_0"),
        ({"x": X / 64 - 2, "y": Y}, "x ranges from -2 to 1.98"),
        ({"x": X * np.nan, "y": Y}, "x ranges from nan"),
        ({"x": X.reshape(20, -1), "y": Y}, "x must hold images"),
        ({"x": X, "y": Y[:19]}, "y of shape .19. does not fit"),
        ({"x": X, "y": Y - 1}, "y ranges from -1"),
        ({"x": X, "y": Y * 10**9}, "y ranges from 0 to 3000000000"),
        ({"x": X, "y": Y / 3}, "whole numbers"),
        ({"x": X, "y": Y.astype(object)}, "allow_pickle=False"),
        ({"x": X, "y": Y, "class_names": ["a", "b"]}, "label 3 is not one of the 2"),
        ({"x_train": X, "y_train": Y, "x_test": X}, "x_test has no labels"),
        ({"x_train": X, "x_test": X[:, :4]}, "splits differ"),
        ({"x_train": X, "x_test": X}, "every training image"),
        ({"x": X[:1], "y": Y[:1]}, "too few images"),
    ],
)
def test_mistakes_name_the_file_and_the_array(npz, contents, message):
    with pytest.raises(ValueError, match=rf"set\.npz: .*{message}"):
        load_data(npz(**contents))


def test_a_truncated_archive_is_named(npz):
    path = npz(x=X, y=Y)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"set\.npz"):
        load_data(path)


def test_an_archive_over_the_limit_is_refused_unread(npz, monkeypatch):
    path = npz(x=np.zeros((100, 100, 100), np.uint8))
    monkeypatch.setattr(archives, "MAX_ARCHIVE_BYTES", 10 * path.stat().st_size)
    monkeypatch.delattr(np.lib.format, "read_array")
    with pytest.raises(ValueError, match="over the limit"):
        load_data(path)


def test_millions_of_tiny_images_are_refused_unread(npz, monkeypatch):
    path = npz(x=np.zeros((2_000_001, 1, 1), np.uint8))
    monkeypatch.delattr(np.lib.format, "read_array")
    with pytest.raises(ValueError, match="2,000,001 images, over the limit of 2,000,000"):
        load_data(path)


def test_a_stray_label_makes_no_classes_unless_they_are_asked_for(npz):
    path = npz(x=X, y=np.append(Y[1:], 99_999))
    with pytest.raises(ValueError, match=r"label 99,999 .* only 5 occur.*limit of 1,000"):
        load_data(path)
    assert load_data(path, classes=100_000).classes == 100_000


def test_no_array_is_dropped_without_a_word(npz):
    with pytest.warns(UserWarning, match="left out arrays.*: x_dev, y_dev, y_test"):
        data = load_data(npz(x_train=X[5:], y_train=Y[5:], x_dev=X[:5], y_dev=Y[:5], y_test=Y))
    assert "x_dev" in data.describe()
    with pytest.raises(ValueError, match="both labels and masks could be"):
        load_data(npz(images=X, labels=Y, masks=X[..., 0] % 2))


def test_classes_that_never_occur_are_noticed(tmp_path):
    x = np.random.default_rng(0).integers(256, size=(10, 8, 8), dtype=np.uint8)
    np.savez(tmp_path / "stray.npz", x=x, y=[0, 1] * 4 + [0, 255])
    with pytest.warns(UserWarning, match="256 classes, of which 3 occur"):
        load_data(tmp_path / "stray.npz")
