"""The conventional point estimates that the Bayesian maps are compared with.

Nonlinear least squares with information criteria is in `least_squares`. Spectral analysis and the
graphical and reference-tissue methods are behind `linear.LinearEstimator`.
"""
