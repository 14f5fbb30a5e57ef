"""The infrastructure of compiled kernels: SIMD types, record structs and the compile cache.

A kernel is written once, as scalar formulas over `lanes.Lanes`. It then runs as numpy code, as LLVM
vector code on a CPU (`vector`), or on the threads of a CUDA warp (`warp`). This package knows
nothing of PET.
"""
