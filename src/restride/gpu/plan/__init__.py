"""Planning passes as kernel launches, which are plain data. Planning needs neither Triton nor a GPU."""
