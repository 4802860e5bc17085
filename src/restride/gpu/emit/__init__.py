"""Emitting the Triton source of a launch. The source holds only numbers and fixed names, and no text of a caller."""
