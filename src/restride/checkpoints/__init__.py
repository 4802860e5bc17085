"""Whole models: quantising them, getting them back, and writing their folders."""
