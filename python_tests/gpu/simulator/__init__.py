"""A simulated GPU: torch's own CUDA host code runs, and the CPU does the arithmetic.

`../run` starts Python on it, `probes` is what tests use, and docs/gpu.md describes the parts.
"""
