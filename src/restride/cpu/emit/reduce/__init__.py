"""The kernels that reduce over rows and then map, and the one that runs them in turn."""
