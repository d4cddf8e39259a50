import numpy as np
import pytest

from sat_ext.data import load_data

pytestmark = pytest.mark.filterwarnings("ignore::sat_ext.data.DataNotice")

KINDS = ["cat", "café, noir", "eel"]
TRUTH = {n: KINDS[n % 3] for n in range(12)}


def table(row='{n:03}.png,"{kind}"', header="file,kind", end="\n"):
    rows = [row.format(n=n, kind=kind, site=n % 2) for n, kind in TRUTH.items()]
    return end.join([header] * bool(header) + rows) + end


@pytest.fixture
def kaggle(write, tmp_path):
    """Training images whose first pixel is their number, and test images of the same names."""
    for n in TRUTH:
        write(f"train_images/{n:03}.png", level=n)
        write(f"test_images/{n:03}.png", level=100 + n)
    (tmp_path / "sample_submission.csv").write_text(table("{n:03}.png,cat"))

    def kaggle(text, name="train.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path

    return kaggle


def kinds(data, *splits):
    return {
        int(x[0, 0, 0]): data.class_names[y]
        for split in splits or (data.train, data.test)
        for x, y in zip(split.images, split.labels, strict=True)
    }


@pytest.mark.parametrize(
    "text",
    [
        table(),
        "\ufeff" + table(end="\r\n"),
        table(end="\r"),
        table("{n:03}.png;{kind}", "file;kind"),
        "sep=;\n" + table("{n:03}.png;{kind}", "file;kind"),
        table("{n:03}.png\t{kind}", "file\tkind"),
        "Labels of 2024,,\n,,\n" + table('{n:03}.png,"{kind}",', "file,kind,") + ",,\n\n",
        table(' {n:03}.png , "{kind} "', " file , kind "),
        table(header=""),
        table('{n},"{kind}"', "id,kind"),
        table('{n}.0,"{kind}"', "id,kind"),
        table('{n},"{kind}",{n:03}.png', ",kind,file"),
        table('C:\\data\\train_images\\{n:03}.png,"{kind}"'),
        table('{site},{n:03}.png,"{kind}"', "site,file,Label"),
        table() + table(),
        table().replace("é", "e\u0301", 1),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(kaggle, text):
    data = load_data(kaggle(text))
    assert kinds(data) == TRUTH and len(data.test) == 2
    assert "12 in test_images/" in data.describe()


def test_a_test_table_is_the_test_split_only_if_it_has_labels(kaggle):
    kaggle(table())
    assert kinds(load_data(kaggle(table("{n:03}.png", "file"), "test.csv"))) == TRUTH
    assert kinds(load_data(kaggle(table("{n:03}.png,{site}", "file,site"), "test.csv"))) == TRUTH
    data = load_data(kaggle(table(), "test.csv"))
    assert kinds(data, data.train) == TRUTH
    assert kinds(data, data.test) == {100 + n: kind for n, kind in TRUTH.items()}


def test_hugging_faces_metadata_in_each_split(kaggle):
    for role in ("train", "test"):
        root = kaggle(table(header="file_name,label"), f"{role}_images/metadata.csv")
    data = load_data(root, classes=KINDS)
    assert (data.train.labels.tolist(), data.test.labels.tolist()) == ([0, 1, 2] * 4,) * 2
    assert min(kinds(data, data.test)) == 100


def test_a_column_may_give_the_split(kaggle):
    text = table('train_images/{n:03}.png,"{kind}",{site}', "file,kind,set")
    data = load_data(kaggle(text.replace(",0\n", ",Train\n").replace(",1\n", ",val\n"), "all.csv"))
    assert kinds(data, data.test) == {n: TRUTH[n] for n in range(1, 12, 2)}


@pytest.mark.parametrize("form", ["d", ".1f", ".18e"])
def test_numbers_as_labels_are_not_taken_for_the_images(kaggle, form):
    root = kaggle("label,id\n" + "".join(f"{n % 2 * 2:{form}},{n}\n" for n in TRUTH))
    assert kinds(load_data(root, classes=3)) == {n: str(n % 2 * 2) for n in TRUTH}


def test_ambiguous_columns_are_listed_and_can_be_chosen(kaggle):
    root = kaggle(table('{n:03}.png,"{kind}",{site}', "file,kind,site"))
    with pytest.raises(ValueError, match=r"set label_column to one of \['kind', 'site'\]"):
        load_data(root)
    assert kinds(load_data(root, label_column="kind")) == TRUTH
    kaggle("a,b,label\n" + "".join(f"{n},{11 - n},{n % 3 > 0}\n" for n in TRUTH))
    with pytest.raises(ValueError, match=r"both 'a' and 'b'.*image_column"):
        load_data(root)
    assert kinds(load_data(root, image_column="b"))[11] == "False"


def test_blank_and_miscased_labels_are_noted(kaggle):
    data = load_data(kaggle(table().replace('"eel"', "", 1).replace("cat", "Cat", 1)))
    assert kinds(data) == {n: kind for n, kind in TRUTH.items() if n != 2}
    assert "line 4" in data.notices[0] and "'Cat' for 'cat'" in data.notices[1]


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        (table(), "cp1252", "not UTF-8"),
        (table(), "utf-16", "not UTF-8"),
        (table().replace("000.png", "lost.png"), "utf-8", "line 2: 'lost.png' is no image"),
        (table() + "003.png,eel\n", "utf-8", "line 14: 003.png has another label.*line 5"),
        (table("{n:03}.png,0.{site}5"), "utf-8", "'0.05' is not one class"),
        (table("{n:03}.png,1 {site}"), "utf-8", "'1 0' is not one class"),
        (table("{n:03}.png,photo no. {n}"), "utf-8", "which column holds classes"),
        (table("{n:03}.png,{site}").replace(",1", ",#REF!", 1), "utf-8", "line 3.*class number"),
        (table("{n:03}.png,cat"), "utf-8", "the same label"),
    ],
)
def test_tables_that_make_no_sense_are_refused(kaggle, text, encoding, message):
    with pytest.raises(ValueError, match=rf"train\.csv.*{message}"):
        load_data(kaggle(text, encoding=encoding))


def test_one_of_two_tables_is_chosen_by_its_path(kaggle):
    kaggle(table())
    root = kaggle(table("{n:03}.png,{site}"), "train_sites.csv")
    with pytest.raises(ValueError, match="give its path"):
        load_data(root)
    assert kinds(load_data(root / "train.csv")) == TRUTH


def test_class_folders_stand_unless_a_table_disagrees(write, tmp_path):
    for n in TRUTH:
        write(f"site{'AB'[n % 2]}/{n:03}.png", level=n)
    by_folder = {n: f"site{'AB'[n % 2]}" for n in TRUTH}
    (tmp_path / "list.csv").write_text(table("{n:03}.png,{site}"))
    (tmp_path / "notes.csv").write_bytes(np.arange(256, dtype=np.uint8).tobytes())
    assert kinds(load_data(tmp_path)) == by_folder
    (tmp_path / "notes.csv").unlink()
    (tmp_path / "list.csv").write_text(table(), "utf-8")
    with pytest.raises(ValueError, match=r"label_column to folder, or to one of \['kind'\]"):
        load_data(tmp_path)
    assert kinds(load_data(tmp_path, label_column="folder")) == by_folder
    assert kinds(load_data(tmp_path, label_column="kind")) == TRUTH


def test_a_table_of_one_folder_does_not_vouch_for_the_folders(write, tmp_path):
    for n in TRUTH:
        write(f"labelled/{n:03}.png", level=n)
    write("new/unseen.png")
    (tmp_path / "list.csv").write_text(table('{n:03}.png,"{kind}",v1', "file,kind,tool"), "utf-8")
    with pytest.raises(ValueError, match="label_column"):
        load_data(tmp_path)


@pytest.fixture
def pets(write, tmp_path):
    """Thirty cats and dogs, of which the first has the given label."""

    def pets(first, **options):
        labels = [first, *["dog", "cat"] * 15]
        rows = [f"{write(f'images/{n}.png').name},{label}" for n, label in enumerate(labels)]
        (tmp_path / "train.csv").write_text("\n".join(["file,label", *rows]))
        return load_data(tmp_path, **options)

    return pets


@pytest.mark.parametrize(("label", "images"), [("cat.", 31), ("'Cat'", 31), ("?", 30)])
def test_punctuation_makes_no_class(pets, label, images):
    data = pets(label)
    assert data.class_names == ("cat", "dog") and data.notices
    assert len(data.train) + len(data.test) == images


@pytest.mark.parametrize(
    ("label", "doubt"),
    [
        ("cats", "slip for 'cat'"),
        ("dgo", "slip for 'dog'"),
        ("cat dog", "several classes"),
        ("label", "repeat the header"),
    ],
)
def test_a_stray_label_is_refused_unless_it_is_vouched_for(pets, label, doubt):
    with pytest.raises(ValueError, match=f"line 2: the label '{label}' .*{doubt}"):
        pets(label)
    kept = pets(label, label_column="label")
    assert label in kept.class_names and doubt in kept.notices[0]
    assert not pets(label, classes=["cat", "dog", label]).notices


def test_a_rare_class_is_no_stray(pets):
    assert pets("hot dog").class_names == ("cat", "dog", "hot dog")
