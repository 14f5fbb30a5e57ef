"""Quality control: checks of a scan's frames, motion, input function and reference tissue.

A `check_*` function returns coded diagnostics, and a `validate_*` function raises InputError. The
package also defines the flags of individual TACs, and which warnings make `--strict` fail.
"""
