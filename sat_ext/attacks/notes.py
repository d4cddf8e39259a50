"""What a result says about itself. Those that begin with "Unreliable" make it so."""

NO_LABELS = "The fitting data has no labels, so the model's own predictions stood in for them."
NO_TEST_LABELS = "The test data has no labels, so success is a changed prediction, not an error."
NOT_FOR_BYTES = (
    "Its changes are no whole grey levels, so it is weaker in images that are saved as 8-bit files."
)
NO_GRADIENT = (
    "Unreliable: the model gives this attack no gradient on most images, so a weak result says "
    "nothing about its robustness."
)
NOISE_WINS = (
    "Unreliable: random noise of the same size did as well as the attack, so the model's "
    "gradients look unusable and a stronger perturbation may exist."
)
STRAIGHT_THROUGH = (
    "The model rounds, so the attack passed its gradients straight through those steps."
)
SCORES_TOOK_OVER = "The model gives no gradient, so the search on scores alone took over."
SCORES_ONLY = (
    "Unreliable: a search on scores alone is weaker than one on gradients, so the model may be far "
    "less robust than this. Attack its torch form too, and score that perturbation here."
)
MISLEADING = (
    "Unreliable: the model's gradients point no better than chance, so the search on scores alone "
    "ran as well. This is the better of the two, and a stronger perturbation may exist."
)
CUT_SHORT = (
    "Unreliable: the attack was cut short before it had stopped improving, so the model may be "
    "far less robust than this. Give it a larger budget."
)
FEW_TEST_IMAGES = (
    "Unreliable: there are too few test images to know the success rate within ten points."
)
FEW_FITTING_IMAGES = (
    "Unreliable: the perturbation does far better on the fitting images than on others, so an "
    "attacker with more images would do better."
)


def reliable(notes: tuple[str, ...] | list[str]) -> bool:
    return not any(note.startswith("Unreliable") for note in notes)
