"""Times every op beside eager PyTorch, torch.compile and a copy. See docs/performance.md."""
