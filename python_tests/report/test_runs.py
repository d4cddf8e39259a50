"""Which saved results are one model, which are namesakes, and which may be compared."""

import pytest

from sat_ext.report import comparisons, finding, load, most_robust, pareto_front


def labels(results):
    return [result.label for result in results]


def test_namesakes_get_as_much_of_their_folders_as_tells_them_apart(run, entry):
    folders = [run(f, entry("net")) for f in ("a/net", "b/net", "b/again")]
    alone = run("c", entry("other"))
    assert labels(load(*folders, alone, alone)) == ["a/net", "b/net", "net (b/again)", "other"]


def test_an_evaluation_takes_the_settings_of_its_training_run(run, entry):
    trained = run("hard", entry("hard", 0.87, False, ("shared", 64, 14)))
    source = {"model": "resnet20", "weights": "moved/hard/model.safetensors"}
    measured = run("measured", entry("model.safetensors", 0.87, 40), arguments=source)
    (result,) = load(trained, measured)
    assert (result.label, result.entry.settings.sharedness, result.robustness) == ("hard", 64, 40)
    assert len(result.entry.history) == 2


def test_a_weaker_search_does_not_make_a_model_look_more_robust(run, entry):
    trained = run("hard", entry("hard", 0.87, 50, ("shared", 64, 14)))
    again = [run(f"e{n}", entry("hard", 0.87, n), arguments={"model": "hard"}) for n in (40, 60)]
    (result,) = load(trained, *again)
    assert result.robustness == 40 and "Also searched in hard, e60" in result.attack.notes[0]


@pytest.mark.parametrize(
    ("levels", "interval", "shown"),
    [(60, [55, 65], 40), (38, [20, 60], 40), (38, [20, None], 40), (20, [18, 22], 20)],
)
def test_an_unreliable_search_is_shown_only_if_it_refutes(run, entry, levels, interval, shown):
    def searched(name, levels, interval, **more):
        ends = [end and end / 255 for end in interval]
        return run(name, entry("m", 0.9, levels, **more) | {"id": "a", "eps_uni_interval": ends})

    folders = searched("doubtful", levels, interval, reliable=False), searched("sure", 40, [37, 43])
    (result,) = load(*folders)
    assert (result.robustness, result.ranked) == (shown, shown == 40)


def test_another_model_of_that_name_is_not_taken_for_it(run, entry):
    trained = run("hard", entry("hard", 0.87, False, ("shared", 64, 14)))
    measured = run("measured", entry("hard", 0.8701, 40), arguments={"model": "seed2/hard"})
    assert [bool(result.entry.settings) for result in load(trained, measured)] == [True, False]


@pytest.mark.parametrize(
    ("attack", "saved"),
    [
        ({"method": "portfolio"}, {}),
        ({"unit": {"norm": "l2", "words": "in l2 norm", "factor": 1}}, {}),
        ({"rate": 0.5}, {}),
        ({"rate": None}, {}),
        ({"targeted": True}, {"target": [1]}),
        ({}, {"data": {"name": "plants"}}),
        ({}, {"names": ["a", "b", "c"]}),
        ({}, {"data": {"validation": True}}),
        ({}, {"arguments": {"mask": "corner.png"}}),
    ],
)
def test_unlike_measurements_never_share_a_front(run, entry, attack, saved):
    results = load(run("a", entry("x"), entry("y")), run("b", entry("z", **attack), **saved))
    assert list(map(labels, comparisons(results))) == [["x", "y"], ["z"]]
    for function in (pareto_front, most_robust, finding):
        with pytest.raises(ValueError, match="not comparable"):
            function(results)


@pytest.mark.parametrize(
    ("saved", "named"),
    [
        (lambda n: {"arguments": {"data": f"site{n}/pets"}}, "site0/pets"),
        (lambda n: {"arguments": {"data": "pets", "void": n}}, "void 0"),
        (lambda n: {"data": {"id": f"{n}"}}, "test set 0"),
        (lambda n: {"data": {"shape": [3, 4, 4 + n]}}, "3x4x4"),
    ],
)
def test_what_differs_between_namesakes_is_named(run, entry, saved, named):
    with pytest.raises(ValueError, match=f"not comparable.*{named}"):
        finding(load(*(run(f"r{n}", entry("m"), **saved(n)) for n in (0, 1))))


def test_two_masks_of_one_name_are_two_comparisons(run, entry):
    assert len(comparisons(load(run("r", *(entry(n, mask="m.png", aim=n) for n in "ab"))))) == 2


def test_two_target_scenes_are_two_comparisons(run, entry):
    folders = [
        run(f"to{n}", entry("x", targeted=True), target=[[n] * 4] * 4, data={"dense": True})
        for n in (0, 1)
    ]
    assert len(comparisons(load(*folders))) == 2


def test_results_without_models_are_refused(run):
    with pytest.raises(ValueError, match="name no models"):
        load(run("empty"))


def test_a_model_is_known_by_its_id_under_any_name(run, entry):
    trained = run("hard", entry("hard", 0.87, False, ("shared", 64, 14)) | {"id": "a"})
    renamed = run("renamed", entry("best.safetensors", 0.8701, 40) | {"id": "a"})
    namesake = run("other", entry("hard", 0.87, 9) | {"id": "b"}, arguments={"model": "hard"})
    found = load(trained, renamed, namesake)
    assert [(r.robustness, bool(r.entry.settings)) for r in found] == [(40, True), (9, False)]


def test_the_baseline_is_the_model_that_was_fine_tuned(run, entry):
    child = entry("child", 0.95, 30, ("shared", 64, 14)) | {"id": "b", "parent": "a"}
    results = load(run("r", entry("published", 0.9, 10) | {"id": "a"}, child))
    assert "3.0 times the 10 for “published”" in finding(results)
