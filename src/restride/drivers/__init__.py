"""Checking and timing of problems, for the `bench`, `benchdnn`, `miopen` and `replay` commands."""
