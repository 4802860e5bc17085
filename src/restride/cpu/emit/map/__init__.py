"""The tile kernel, which runs an element-wise map. `tile_kernel` emits its loops, and `tile` their body."""
