"""Simulated dynamic scans whose true parameters are known.

`smooth_phantom` satisfies the kinetic model exactly and has additive noise. `count_phantom` images
its tissues through the simulated tomograph in `scanner`, which mixes tissues and skews the noise.
`manual_samples` simulates sparse blood data, and `files` saves a phantom as petfit's input files.
"""
