"""Numerical methods that know nothing of PET: array helpers, change points and interpolation.

Functions here take arrays and numbers, and never petfit's records.
"""
