"""Planning the moves of elements: tiles, cache blocks, and how they reach memory."""
