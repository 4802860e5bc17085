"""The on-disk cache of compiled kernels and tuning records, with one checksummed file for each.

A store that cannot be read or written never makes an operation fail.
"""
