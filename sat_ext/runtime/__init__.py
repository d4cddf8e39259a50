"""How a user's model is run: pixel space, precision, the frozen model, graph capture, ranks."""
