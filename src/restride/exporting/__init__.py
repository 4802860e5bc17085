"""Ahead-of-time compilation: a problem's programs, the runner and the kernels in one object file, with a C header.

operation      `export`, which checks the request and writes the two files
targets        the triples and CPUs that can be named
interface      the C function's name, parameters and error codes
constants      the numbers that are fixed in the object
written        a problem's layouts as the user wrote them
growth         how one array's layout follows the extent of dimension 0
resizing       the same problem with another extent
chunks         programs of fixed sizes, for a static export and for a batch of independent items
coverage       templates, for every other dynamic export
header         the text of the header
data, emit     the IR of the object: its read-only data and kernels, and the C function
"""
