"""Reading and writing tensors in files, with the metadata that records their layouts."""
