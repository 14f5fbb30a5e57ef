"""Test-retest statistics of each region, from a one-way analysis of variance.

With two scans for each participant, and the mean squares MSW within and MSB between participants:

    ICC = (MSB - MSW) / (MSB + MSW)                  ICC(1,1) of Shrout and Fleiss (1979)
    smallest detectable difference = 1.96 sqrt(2 MSW)
"""

import numpy as np
from scipy.special import ndtri

from petfit.numerics.arrays import Array, Maps


def compute_retest_statistics(first: Array, second: Array, posterior_variance: Array) -> Maps:
    """Compute each region's test-retest variability, bias, ICC and smallest detectable difference.

    A pair with a missing value is left out of that region's statistics.

    Args:
        first: The outcome in each participant's first scan, with shape (pair_count, region_count).
        second: The outcome in the second scan, with the same shape.
        posterior_variance: The mean of each pair's two posterior variances, with the same shape.

    Returns:
        The columns of the retest table, each with shape (region_count,).
    """
    pair_means = np.ma.masked_invalid((first + second) / 2)
    differences = np.ma.masked_invalid(second - first)
    pair_counts = differences.count(axis=0)
    grand_mean = pair_means.mean(axis=0)
    within_mean_square = (differences**2).mean(axis=0) / 2
    between_mean_square = 2 * ((pair_means - grand_mean) ** 2).sum(axis=0) / (pair_counts - 1)
    icc = (between_mean_square - within_mean_square) / (between_mean_square + within_mean_square)
    smallest_detectable_difference = ndtri(0.975) * np.ma.sqrt(2 * within_mean_square)
    columns = {
        "mean": grand_mean,
        "variability": 100 * abs(differences / pair_means).mean(axis=0),
        "bias": 100 * (differences / abs(pair_means)).mean(axis=0),
        "icc": icc,
        "within_sd": np.ma.sqrt(within_mean_square),
        "sdd": smallest_detectable_difference,
        "sdd_percent": 100 * smallest_detectable_difference / abs(grand_mean),
        "stated_sd": np.ma.sqrt(np.ma.masked_invalid(posterior_variance).mean(axis=0)),
    }
    filled_columns = {name: np.ma.filled(values, np.nan) for name, values in columns.items()}
    return {"pairs": pair_counts} | filled_columns
