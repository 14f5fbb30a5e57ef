"""The policy that decides which warnings fail `--strict` and count in a study's summary."""

from collections.abc import Iterable

from petfit.diagnostics import Diagnostic, WarningCode

# Every other code is blocking, so that a new one counts until someone decides that it need not.
_NON_BLOCKING_CODES = frozenset({WarningCode.MASK_MADE})
# Flags are tolerated up to these fractions of the fitted rows. Most masks have a few flagged
# voxels, and one region is already a large fraction of a short table.
_MAX_FLAGGED_VOXEL_FRACTION = 0.05
_MAX_FLAGGED_REGION_FRACTION = 0.2


def select_blocking_warnings(
    diagnostics: Iterable[Diagnostic],
    flagged_count: int | None = None,
    row_count: int | None = None,
    has_maps: bool = True,
) -> list[Diagnostic]:
    """Return the diagnostics that make a result unreliable, and so fail `--strict`.

    Warnings about flags are omitted if only a small fraction of the rows is flagged.

    Args:
        diagnostics: All warnings about the result.
        flagged_count: The number of rows with a flag, or None before a fit.
        row_count: The number of fitted rows, or None before a fit.
        has_maps: Whether the rows are voxels, for which that fraction is lower than for regions.
    """
    ignored_codes = set(_NON_BLOCKING_CODES)
    if flagged_count is not None and row_count is not None:
        max_fraction = _MAX_FLAGGED_VOXEL_FRACTION if has_maps else _MAX_FLAGGED_REGION_FRACTION
        if flagged_count <= max_fraction * row_count:
            ignored_codes.add(WarningCode.FLAGGED)
    return [diagnostic for diagnostic in diagnostics if diagnostic.code not in ignored_codes]
