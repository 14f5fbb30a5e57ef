"""How TACs depart from the model: frame variances, outliers, and errors shared across a scan."""
