"""The heap adversary, universal attacks, and the perturbations that they find."""
