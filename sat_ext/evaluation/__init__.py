"""Scores, the robustness search and the analyses."""
