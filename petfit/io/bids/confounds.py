"""Read the head motion that a preprocessing pipeline estimated and corrected."""

from pathlib import Path

import numpy as np

from petfit.diagnostics import ProcessingLog
from petfit.io.bids.names import find_confounds
from petfit.io.files import InputFileRegistry, prefix_read_errors
from petfit.io.tables import parse_table
from petfit.io.tissue.timing import MAX_FRAME_ROWS
from petfit.numerics.arrays import Array

_POSE_KEYS = ("transx", "transy", "transz", "rotx", "roty", "rotz")
# From the brain's centre to the cortex, as in the definition of framewise displacement.
_HEAD_RADIUS_MM = 50.0


def read_corrected_poses(
    path: Path, frame_count: int, file_registry: InputFileRegistry, log: ProcessingLog
) -> Array | None:
    """Read the head's pose in each frame from the confounds table beside the scan at `path`.

    The result has shape (frame_count, 6) and is in mm: three translations, then three rotations
    as arc lengths at the cortex. It is None if there is no table with a pose for each frame.
    """
    table_path = find_confounds(path)
    if table_path is None:
        return None
    with prefix_read_errors(table_path):
        table = parse_table(
            file_registry.read_table_text(table_path),
            is_header=bool,  # accepts the first row
            header_description="names",
            max_row_count=MAX_FRAME_ROWS,
        )
        columns = [column for key in _POSE_KEYS if (column := table.find_column({key}))]
        if len(columns) < len(_POSE_KEYS) or len(table.line_numbers) != frame_count:
            log.add_step("The table is not used: it lacks a pose for each frame.", table_path.name)
            return None
        values = [table.parse_numbers(column) for column in columns]
    poses = np.nan_to_num(values, posinf=0, neginf=0)
    return poses.T * np.repeat([1.0, _HEAD_RADIUS_MM], 3)
