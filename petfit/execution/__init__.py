"""How work is run: executors, threads, file locks, checkpoints, progress and source hashes.

Nothing here knows of PET, and no choice made here changes a result.
"""
