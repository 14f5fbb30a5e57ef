"""Read BIDS metadata: file names, inherited JSON sidecars, motion tables and a scan's runs.

These readers serve every command. The `petfit bids` command itself is in `petfit.bids`.
"""
