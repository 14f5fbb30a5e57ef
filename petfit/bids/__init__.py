"""Fitting a whole study, as a BIDS App.

`discovery` finds each scan's files, and `derivative` says where its results go. The `participant`
level fits every scan under a shared `study_prior`. The `group` level checks the saved results
(`staleness`, `qc`), tabulates them and runs `comparisons` between sessions.
"""
