"""The public operations. Each describes its call as a `Request`, with the function that prepares it on a miss."""
