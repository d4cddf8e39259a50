import base64
import subprocess
import sys
from html.parser import HTMLParser

import pytest

from sat_ext.cli import main
from sat_ext.report import write_report


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.words = set(), [], []
        self.feed(path.read_text("utf-8"))
        self.text = " ".join(" ".join(self.words).split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.words.append(data)


def figures(folder):
    return {path.stem for path in (folder / "report-figures").iterdir()}


def test_one_offline_file_in_which_names_stay_text(run, entry):
    names = ["<script>x</script>", r"$\nope{$", "猫\udcff"]
    first = entry('"><b>$\\a$', 0.93, 10, ("adversarial", 1, 4), notes=["<i>note</i>"])
    folder = run("r", first, entry("_hard", 0.9, 30, ("shared", 64, 14)), names=names)
    page = Page(write_report(folder))
    assert not page.tags & {"script", "b", "i", "link"}
    assert '"><b>$\\a$: <i>note</i>' in page.text and "Fooling “_hard” took 30" in page.text
    assert "σ s ε = 4 ε = 14 0.7 1 10 93.0% 0.7 64 30 90.0%" in page.text
    assert figures(folder) == {
        *("pareto-front", "error-against-radius", "perturbed-images", "perturbations"),
        *("predicted-classes", "risk-ladder", "training-curves"),
    }
    embedded = {
        base64.b64decode(link.removeprefix("data:image/png;base64,")) for link in page.links
    }
    assert embedded == {path.read_bytes() for path in (folder / "report-figures").iterdir()}


@pytest.mark.parametrize(
    ("made", "words"),
    [
        ({"levels": None}, "not reached"),
        ({"levels": 0}, "no perturbation at all"),
        ({"reliable": False, "method": "noise"}, "10 (unreliable)"),
        ({"accuracy": None, "rate": None}, "Fooling rate"),
    ],
)
def test_results_with_parts_missing(run, entry, made, words):
    names = () if "accuracy" in made else ("cat", "dog", "eel")
    assert words in Page(write_report(run("r", entry("m", **made), names=names))).text


def test_the_table_keeps_eps_uni_apart_from_the_saved_radius(run, entry):
    model = entry("m", 0.9, 9.4, eps=10 / 255) | {"eps_uni_interval": [9 / 255, None]}
    text = Page(write_report(run("r", model))).text
    assert "ε_uni Accuracy Saved at Error rate" in text and "m 9.4 9 or more 90.0% 10 80.0%" in text


def test_redrawing_drops_its_own_old_figures_only(run, entry):
    folder = run("r", entry("m"))
    write_report(folder)
    (folder / "report-figures/risk-ladder-2.png").write_text("mine")
    write_report(run("r", entry("m", levels=False, trained=("none", None, 0))))
    assert figures(folder) == {"training-curves", "risk-ladder-2"}


def test_the_command_compares_mixed_runs_in_separate_parts(run, entry, tmp_path, capsys):
    pets = run("a", entry("m", 0.9, False, ("none", None, 0)))
    plants = run("b", entry("m", 0.8, False, ("none", None, 0)), data={"name": "plants"})
    assert main(["report", str(pets), str(plants), "--out", str(tmp_path / "both")]) == 0
    text = Page(tmp_path / "both" / "report.html").text
    assert "do not compare" in text and "“m (a)” reaches 90.0%" in text and "“m (b)”" in text
    assert main(["report", str(pets), str(plants), "--out", str(pets)]) == 1
    assert main(["report", str(tmp_path / "absent")]) == 1
    errors = capsys.readouterr().err
    assert "holds another run" in errors and "absent: No such file" in errors


def test_a_report_needs_neither_torch_nor_the_extension(run, entry):
    folder = run("r", entry("m", trained=("shared", 64, 14)))
    code = (
        "import sys; sys.modules['torch'] = sys.modules['sat_ext.ops'] = None;"
        "from sat_ext.cli import main; sys.exit(main(sys.argv[1:]))"
    )
    subprocess.run([sys.executable, "-c", code, "report", folder], check=True)
    assert "10 grey levels" in Page(folder / "report.html").text
