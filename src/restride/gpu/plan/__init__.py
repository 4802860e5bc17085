"""From a problem to launches, as plain data. It needs neither Triton nor a GPU."""
