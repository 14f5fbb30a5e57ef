"""Methods by which neighbouring voxels inform each other.

The local prior adapts each voxel's prior to its neighbours, and smooths no data. `--spatial` uses
wavelet denoising before the fit, and a Potts prior on the model order after it. All three see the
geometry only through `GridNeighbours`.
"""
