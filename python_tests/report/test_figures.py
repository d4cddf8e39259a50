"""The figures show the saved numbers and pixels."""

import matplotlib
import numpy as np
import pytest

from sat_ext import report
from sat_ext.class_names import imagenet_classes
from sat_ext.report import load
from sat_ext.report.paper import paper_points

CIFAR = {"names": list("0123456789"), "data": {"name": "cifar10", "shape": [3, 32, 32]}}


def lines(axes):
    return [np.round(line.get_xydata(), 6).tolist() for line in axes.lines]


def colours(figure):
    """Of each image's first pixel."""
    return [image.get_array()[0, 0].tolist() for image in figure.axes[0].images]


def texts(figure):
    return [text.get_text() for text in figure.axes[0].texts]


def test_the_front_leaves_out_the_beaten_and_the_unreliable(run, entry):
    models = [entry("a", 0.9, 10), entry("b", 0.8, 40), entry("c", 0.7, 30)]
    drawn = lines(report.pareto_front(load(run("r", *models, entry("d", reliable=False)))).axes[0])
    assert drawn[:4] == [[[0.9, 10], [0.8, 40]], [[0.9, 10]], [[0.8, 40]], [[0.7, 30]]]


def test_the_front_shows_intervals_and_a_curve_its_doubts(run, entry):
    sure = entry("a") | {"eps_uni_interval": [8 / 255, 13 / 255]}
    results = load(run("r", sure, entry("b", reliable=False)))
    (bars,) = report.pareto_front(results).axes[0].collections
    np.testing.assert_allclose(bars.get_segments(), [[[0.9, 8], [0.9, 13]]])
    (legend,) = report.error_against_radius(results).legends
    assert [text.get_text() for text in legend.texts][:2] == ["a", "(unreliable) b"]


def test_the_papers_points_appear_on_its_data_and_for_its_question_only(run, entry):
    ours = load(run("cifar", entry("m", classes=10), **CIFAR))
    assert any([0.8994, 44.08] in line for line in lines(report.pareto_front(ours).axes[0]))
    assert len(paper_points(ours[0])) == 4 * 3 * 9 + 1
    subset = {"names": imagenet_classes(subset=True), "data": {"shape": [3, 224, 224]}}
    points = paper_points(load(run("imagenet", entry("m"), **subset))[0])
    assert (1.0, 32, 10, pytest.approx(0.7274), 25.64) in points
    assert not paper_points(load(run("pets", entry("m")))[0])
    assert not paper_points(load(run("aimed", entry("m", targeted=True), **CIFAR))[0])
    assert not paper_points(load(run("half", entry("m", rate=0.5), **CIFAR))[0])


def test_curves(run, entry):
    results = load(run("r", entry("m", trained=("shared", 8, 4))))
    noise, attack, _ = lines(report.error_against_radius(results).axes[0])
    assert (attack, noise) == ([[0, 0.1], [10, 0.8]], [[0, 0.1], [10, 0.15]])
    ladder = report.risk_ladder(results).axes[0]
    assert lines(ladder) == [[[0, 0.9], [1, 0.6], [2, 0.3]]]
    assert [label.get_text() for label in ladder.get_xticklabels()] == ["1", "2", "all"]
    loss, accuracy = map(lines, report.training_curves(results).axes)
    assert (loss, accuracy) == ([[[1, 2], [2, 1]]], [[[1, 0.4], [2, 0.8]]])


def test_predicted_classes_few_and_many(run, entry):
    few = report.predicted_classes(load(run("few", entry("m")))).axes[0]
    assert [bar.get_height() for bar in few.containers[0]] == [0, 0.8, 0.2]
    saved = run("many", entry("m", classes=1000), names=imagenet_classes())
    assert "80% “ear”" in report.predicted_classes(load(saved)).axes[0].get_title("left")


def test_images_are_unamplified_or_say_their_gain(run, entry):
    results = load(run("r", entry("m")))
    figure = report.perturbed_images(results)
    assert [red for red, _, _ in colours(figure)] == [100, 100, 138, 110, 110]
    assert texts(figure)[-2:] == ["✗ dog", "✓ cat"]
    figure = report.perturbations(results)
    assert colours(figure) == [[248] * 3] and texts(figure)[-1] == "ε = 10: 80.0%\namplified 12×"
    figure = report.perturbations(results, amplify=False)
    assert colours(figure) == [[138] * 3] and texts(figure)[-1].endswith("not amplified")


def test_segmentation_is_in_the_data_sets_colours(run, entry):
    red, green, blue = palette = [[255, 0, 0], [0, 255, 0], [0, 0, 255]]
    data = {"dense": True, "palette": palette}
    for name, target, aim in (("class", [2], blue), ("void", [[255] * 4] * 4, [0, 0, 0])):
        results = load(run(name, entry("m", targeted=True), target=target, data=data))
        shown = colours(report.segmentation_panel(results))
        assert shown == [[100] * 3, red, aim, [138] * 3, [110] * 3, red, green]


def test_a_missing_part_is_named(run, entry):
    with pytest.raises(ValueError, match="none of these results has a training history"):
        report.training_curves(load(run("r", entry("m"))))


def test_drawing_leaves_no_state(run, entry):
    before = dict(matplotlib.rcParams.copy())
    figure = report.risk_ladder(load(run("r", entry("m"))))
    assert figure.canvas.manager is None and dict(matplotlib.rcParams.copy()) == before
