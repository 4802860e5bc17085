"""The row kernel, which runs a body that has groups, and the pipeline kernel, which calls other kernels in turn."""
