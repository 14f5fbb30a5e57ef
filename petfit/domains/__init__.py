"""Where a scan's TACs lie: on a voxel grid, in an unordered array, or in the columns of a table.

The rest of petfit works on arrays with one row for each TAC, and asks a `SpatialDomain` for
anything that depends on geometry. A new geometry, such as a cortical surface, is one more subclass.
"""
