"""Builds the native libraries. It is not installed, and docs/building.md describes it."""
