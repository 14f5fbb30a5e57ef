"""Importance sampling of similar voxels from one shared set of particles.

`grouping` partitions the voxels, and `sampler` samples one proposal for each group. The kernels in
`particle_table`, `importance_weights` and `group_kernel` then reweight that proposal's particles
for every voxel of the group.
"""
