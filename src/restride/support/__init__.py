"""General utilities that know nothing about tensors."""
