"""Read blood tables into `Recording` records.

`recordings.read_recordings` is the entry point. It identifies the columns and the time unit, and
applies any HPLC recovery. Activity units and decay are left to `petfit.preprocessing.blood`.
"""
