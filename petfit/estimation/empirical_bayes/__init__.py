"""Empirical Bayes: a mixture prior over kinetics that is learned from a scan's own voxels.

`learning.select_prior` is the entry point. A "mixture component" is one cluster of that prior,
whereas a "kinetic component" is one exponential term of a TAC.
"""
