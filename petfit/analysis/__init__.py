"""Analyses of the saved regional results of several scans: receptor occupancy and test-retest.

`regional_results` reads and aligns the scans, `occupancy` and `retest` hold the statistics, and
`comparison` combines them into a table with its diagnostics.
"""
