"""GPU kernels.

`tiles` holds the functions that the kernels share, and `launch` chooses a tile and a grid. The
other modules are the kernels and their callers, with the signatures of their namesakes in `numba`.
"""
