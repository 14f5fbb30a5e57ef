"""Read tissue data: dynamic images, tables of regional TACs, frame times, masks and labels.

`scan` is the entry point for an image's metadata, mask and atlas, `images` for its voxels, and
`curves` for a table of time-activity curves (TACs).
"""
