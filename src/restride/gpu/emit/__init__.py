"""From a launch to the text of its Triton kernel. Only numbers and our own names ever reach that text."""
