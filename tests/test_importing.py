def test_importing_loads_nothing_heavy(python):
    code = "heavy = {'torch', 'triton', 'dask', 'hypothesis', 'ml_dtypes', 'llvmlite', 'typer'}\n"
    code += "import sys, restride; print(list(heavy & set(sys.modules)))"
    assert python(code) == "[]"
