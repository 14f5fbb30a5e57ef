"""From a dataset to its posterior maps.

`scan_analysis` estimates what a scan's TACs share, and `fit.fit_scan` runs the rest: `plan` builds
the models, `chunks` distributes the TACs, and `batch_fit` samples each chunk. `model_averaging` and
`derived_outcomes` turn the posteriors into the maps that `map_specs` declares.
"""
