"""Planning the moves of elements: tiles, patches, and how they reach memory."""
