"""A problem as boxes of loops, for any back end."""
