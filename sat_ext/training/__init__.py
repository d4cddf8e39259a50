"""The trainer: its settings, its loop and its checkpoints."""
