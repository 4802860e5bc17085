"""The native entry point. `cpu.entry_abi` has its records, and `runtime.operation` explains it."""
