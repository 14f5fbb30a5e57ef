"""Bit flags that mark the voxels or regions whose results are unreliable, and say why."""

import enum
from typing import override

import numpy as np

from petfit.diagnostics import Diagnostic, WarningCode
from petfit.numerics.arrays import Array
from petfit.sampling.particles.summary import PosteriorSummary

# Convergence is not tested for a less probable model order. It hardly changes the model average,
# and the sampler spends little effort on it.
_MIN_ORDER_PROBABILITY = 0.01
# Below this fraction of the target ESS, the Monte Carlo error is over twice the intended one.
_MIN_ESS_FRACTION = 0.25
# Lenient, since a strict limit on split R-hat would flag many voxels' short chains by chance.
_MAX_RHAT = 1.3
# With more of the posterior at a bound of the prior, that bound determines the median.
MAX_MASS_AT_BOUND = 0.5
# A fit is poor if its residuals exceed both limits: they are then systematic and large.
_MAX_RESIDUAL_AUTOCORRELATION = 0.7
_MAX_RELATIVE_RESIDUAL_NORM = 0.05


class Flag(enum.IntFlag):
    """A bit of the `flags` map. The values, and the names in lower case, are public."""

    BAD_DATA = 1
    SAMPLER_SHORT = 2
    PRIOR_LIMITED = 4
    POOR_FIT = 8
    MOVED = 16


FLAG_MEANINGS = {
    Flag.BAD_DATA: "empty or not finite, and left as NaN",
    Flag.SAMPLER_SHORT: "short of the sampler's target, and left as NaN where it failed",
    Flag.PRIOR_LIMITED: "limited by the prior's slowest rate or its range of K1, not by the data",
    Flag.POOR_FIT: "poorly fitted by every order, or part of a scan whose inputs look wrong",
    Flag.MOVED: "changed by the head's motion",
}
FLAG_ADVICE = {
    Flag.BAD_DATA: "Check the mask.",
    Flag.SAMPLER_SHORT: "A higher --effort may help.",
    Flag.PRIOR_LIMITED: "Read those values as bounds.",
    Flag.POOR_FIT: "Look for motion, vessels or a wrong input function.",
    Flag.MOVED: "Correct the motion, and fit again.",
}
# These are stored in summary.tsv, so they must not change.
_FLAG_LABELS = {
    Flag.BAD_DATA: "no data",
    Flag.SAMPLER_SHORT: "sampler fell short",
    Flag.PRIOR_LIMITED: "limited by the prior",
    Flag.POOR_FIT: "poor fit",
    Flag.MOVED: "head moved",
}


class FlaggedRows(Diagnostic, frozen=True):
    """Some of the fitted TACs have a flag."""

    code = WarningCode.FLAGGED
    flag: Flag
    flagged_count: int
    row_count: int

    @override
    def describe(self) -> str:
        return (
            f"{self.flagged_count:,} of {self.row_count:,} curves have flag {self.flag.value}: "
            f"{FLAG_MEANINGS[self.flag]}. {FLAG_ADVICE[self.flag]}"
        )


def format_flags(flags: int) -> str:
    """Return the labels of the bits set in `flags`, separated by semicolons, or "none"."""
    return "; ".join(_FLAG_LABELS[flag] for flag in Flag(flags)) or "none"


def count_flags(flags: Array) -> dict[str, int]:
    """Count the elements of `flags` that have each bit set, keyed by the flag's lower-case name."""
    return {str(flag.name).lower(): int(np.count_nonzero(flags & flag.value)) for flag in Flag}


def check_flag_counts(flag_counts: dict[str, int], row_count: int) -> list[Diagnostic]:
    """Return a warning for each flag that any of `row_count` TACs has, given `count_flags`."""
    return [
        FlaggedRows(flag, flagged_count, row_count)
        for flag, flagged_count in zip(Flag, flag_counts.values(), strict=True)
        if flagged_count
    ]


def compute_mass_at_bound(summary: PosteriorSummary) -> Array:
    """Return each TAC's posterior probability of lying at a bound of the prior, over all orders."""
    return np.sum(summary.probability * summary.mass_at_bound, axis=1)


def compute_flags(
    summary: PosteriorSummary,
    is_prior_limited: Array,
    weighted_tacs: Array,
    weighted_residuals: Array,
) -> Array:
    """Return each TAC's SAMPLER_SHORT, PRIOR_LIMITED and POOR_FIT bits, as uint8.

    Args:
        summary: The posterior summaries of the TACs.
        is_prior_limited: Shape (tac_count,). True where a TAC is already known to be prior-limited.
        weighted_tacs: Shape (tac_count, frame_count), multiplied by the root of the weights.
        weighted_residuals: The residuals of the fit, with the same shape and weighting.
    """
    # This is false for the NaN of a sampler that failed.
    has_enough_samples = summary.effective_size >= _MIN_ESS_FRACTION * summary.target_ess
    is_order_unconverged = ~has_enough_samples | (summary.rhat > _MAX_RHAT)
    is_order_probable = summary.probability >= _MIN_ORDER_PROBABILITY
    is_unconverged = np.any(is_order_unconverged & is_order_probable, axis=1)

    is_at_bound = compute_mass_at_bound(summary) > MAX_MASS_AT_BOUND

    sum_of_squares = np.sum(weighted_residuals**2, axis=1)
    lag_product = np.sum(weighted_residuals[:, 1:] * weighted_residuals[:, :-1], axis=1)
    is_autocorrelated = lag_product > _MAX_RESIDUAL_AUTOCORRELATION * sum_of_squares
    is_large = sum_of_squares > _MAX_RELATIVE_RESIDUAL_NORM**2 * np.sum(weighted_tacs**2, axis=1)

    flags = (
        Flag.SAMPLER_SHORT * is_unconverged
        + Flag.PRIOR_LIMITED * (is_prior_limited | is_at_bound)
        + Flag.POOR_FIT * (is_autocorrelated & is_large)
    )
    return flags.astype(np.uint8)
