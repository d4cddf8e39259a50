"""Defenses, the training loop and its checkpoints."""
