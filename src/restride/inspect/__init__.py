"""Inspecting layouts and data: `explain`, `diff` and `guess`."""
