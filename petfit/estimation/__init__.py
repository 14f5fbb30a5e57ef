"""Estimates of the parameters that all TACs of a scan share, made before any one is fitted.

These are the delay, the model discrepancy and the other shared errors, the lower bound on rates, a
reference tissue's kinetics, and the empirical Bayes prior. `ScanParameters` collects them.
"""
