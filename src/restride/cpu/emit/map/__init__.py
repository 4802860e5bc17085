"""The kernel that moves elements, a tile at a time."""
