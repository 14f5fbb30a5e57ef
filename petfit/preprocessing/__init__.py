"""Transformations of the measured data that precede any kinetic modelling.

They cover frame selection, decay correction, masks and atlases, the TACs of input regions, image
registration, and blood processing. They take arrays and records, never files, and append what they
did to a `ProcessingLog`.
"""
