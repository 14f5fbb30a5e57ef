"""The particle storage, weighting, random numbers, moves and summaries that all samplers share.

Particles are stored in blocks of shape (PARTICLE_ROWS, LANES), with one particle in each lane, so a
kernel that reads as a formula for one particle processes a whole block.
"""
