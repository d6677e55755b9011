"""CPU kernels.

`lanes` and `rows` turn one-line formulas into vector code, `launch` compiles a kernel for a shape
and runs it on PyTorch's threads, and the other modules are the kernels and their callers.
"""
