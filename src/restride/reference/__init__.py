"""The reference implementation, against which the tests and the benchmark drivers check results.

It is slow, obvious NumPy that shares no code with the planner or the kernels. No operation ever runs on it.
"""
