"""Plain helpers for running a user's model: pixel space, labels, eval mode and ranks."""
