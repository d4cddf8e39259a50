"""Whole attacks and training steps, beside stock PyTorch, tuned PyTorch and other libraries."""
