"""Immutable records of what was measured: frames, TACs, blood recordings, the input and units.

The records validate themselves and derive simple properties. Algorithms that transform them are in
`petfit.preprocessing`.
"""
