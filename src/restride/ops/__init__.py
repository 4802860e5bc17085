"""The public verbs. Each hands its operands to `runtime.calls.call`, with a function that prepares it on a miss."""
