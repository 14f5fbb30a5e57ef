"""Saving results, and reading them back.

An `OutputDirectory` publishes a job's files atomically, together with a `Manifest` that lists them.
The manifest's `CacheKey` says whether the results are up to date, and a fit's manifest is its
`RunRecord`. Files of earlier formats are upgraded by `migrations` as they are read.
"""
