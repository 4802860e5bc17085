"""Planning elementwise maps: their tiles, their cache blocks, and how their results are stored."""
