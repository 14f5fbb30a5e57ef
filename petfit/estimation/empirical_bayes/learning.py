"""Learn a mixture prior over kinetics from a sample of a scan's voxels (empirical Bayes).

Each round estimates by EM the weights of a set of support points that maximise the voxels'
penalised marginal likelihood (an NPMLE), which deconvolves the noise from the voxels' spread. A
Gaussian mixture that is fitted to the weighted points supplies the next round's points. The first
round's are posterior draws from a pilot fit under the standard prior.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from petfit.config.settings import Settings
from petfit.estimation.empirical_bayes.defensive_components import add_defensive_components
from petfit.estimation.empirical_bayes.gaussian_mixture import (
    fit_gaussian_mixture,
    make_mixture_component,
    select_supported_components,
)
from petfit.estimation.empirical_bayes.npmle_kernel import LOG_SCALE_SD
from petfit.estimation.empirical_bayes.support_points import (
    SupportPoints,
    VoxelSample,
    make_voxel_sample,
)
from petfit.estimation.scan_parameters import ScanParameters
from petfit.jit.lanes import LANES
from petfit.models.kinetics.base import KineticModel
from petfit.models.noise.variance_profile import SubspaceDecomposition, make_subspace_decomposition
from petfit.models.parameters import LOG_RATE, MAX_ORDER, PHI
from petfit.models.priors.learned import (
    LearnedPrior,
    MixtureComponent,
    draw_in_support,
    is_in_prior_support,
)
from petfit.models.priors.rate_bounds import MinRateDistribution, compute_bound_cdf
from petfit.numerics.arrays import Array, limit_blas_threads, round_mantissa, select_evenly_spaced
from petfit.sampling.posterior import PosteriorBatch, sample_pilot_posterior

# The mixture has many parameters, and with fewer voxels it would overfit.
_MIN_VOXEL_COUNT = 500
# The run time is proportional to the product of these two. Fewer voxels miss small structures, and
# fewer support points cover the kinetics more coarsely.
_MAX_VOXEL_COUNT = 6000
_SUPPORT_POINT_COUNT = 1500

# A voxel's probability of being sampled is the frequency of its uptake to minus this power. At 1,
# every uptake would be equally common, and noisy extremes would dominate.
_OVERSAMPLING_EXPONENT = 0.6
_UPTAKE_BIN_COUNT = 12
_UPTAKE_QUANTILE_RANGE = (0.002, 0.998)  # keeps those extremes out of the histogram

# The pilot fit only supplies the first support points, so coarse posteriors suffice.
_PILOT_EFFORT = 0.25
# Rounding makes its draws independent of the activity unit, and adds 0.3% of noise.
_PILOT_MANTISSA_BIT_COUNT = 7

# Each round draws its points nearer to the scan's kinetics, and costs as much as the previous one.
_ROUND_COUNT = 4
# The final mixture is fitted to the points of this many last rounds, to lower its sampling error.
_AVERAGED_ROUND_COUNT = 2
# In each round. The count is odd, so that the last iteration is not an over-relaxed one.
_EM_ITERATION_COUNT = 61
# By model order, in nats per voxel. A higher order can mimic a lower one, so it must gain more.
_ORDER_PENALTIES = (0.0, 0.0, 0.07, 0.22)
# A slow rate can mimic noise and discrepancy, so its likelihood is multiplied by this power of the
# probability that the rate bound allows it. A higher power stabilises white matter, and lowers V_D
# in the slowest small regions.
_BOUND_PENALTY_EXPONENT = 0.035

# For each model order. MAX_MIXTURE_COMPONENTS must also hold the four defensive components.
_MAX_FITTED_COMPONENT_COUNT = 7
# By model order, for log rates and log amplitudes, so that no component collapses onto one point.
_MIN_COMPONENT_SDS = (0.0, 0.035, 0.035, 0.1)
# A lower total weight of three-tissue components is a remnant of those that mimic lower orders.
_MIN_THREE_TISSUE_WEIGHT = 0.02
# A component with this many independent voxels keeps half its weight, since one with fewer may
# describe correlated noise. The exponent is steep, so that well-supported ones lose almost nothing.
_HALF_WEIGHT_VOXEL_COUNT = 8
_SHRINKAGE_EXPONENT = 6
# A component that would keep less of its weight is dropped, since each costs time in every voxel.
_MIN_SHRINKAGE_FACTOR = 0.1
# This multiple of one voxel's posterior covariance of log amplitudes is added to each component.
_AMPLITUDE_COVARIANCE_FACTOR = 2.0
# Caps that posterior's SD, for an amplitude that the data do not determine.
_MAX_LOG_AMPLITUDE_SD = 0.7


def select_prior(
    scan_parameters: ScanParameters, settings: Settings, is_regional: bool
) -> LearnedPrior | None:
    """Return the prior for a scan, in the form that is saved, or None if the prior is custom.

    That is the saved prior in `settings` if there is one, and otherwise one learned from the scan's
    voxels. It is the standard prior if `settings` request that, or the TACs are regional or few.
    """
    if settings.saved_prior or settings.custom_prior:
        return settings.saved_prior
    components: tuple[MixtureComponent, ...] = ()
    has_enough_voxels = not is_regional and len(scan_parameters.sample_tacs) >= _MIN_VOXEL_COUNT
    if settings.prior != "standard" and has_enough_voxels:
        with limit_blas_threads():
            components = _learn_components(scan_parameters, settings)
    return settings.model.make_learned_prior(
        scan_parameters.slowest_rate, scan_parameters.rate_bounds, components
    )


def _learn_components(
    scan_parameters: ScanParameters, settings: Settings
) -> tuple[MixtureComponent, ...]:
    """Return the learned and the defensive components, or none if the pilot fit fails."""
    # The prior is a property of the scan, so it must depend on neither the seed nor the unit.
    rng = np.random.default_rng(0)
    model = settings.model
    slowest_rate = scan_parameters.slowest_rate
    tacs = _oversample_rare_uptake(scan_parameters.sample_tacs, scan_parameters.weights)
    pilot = _fit_pilot(select_evenly_spaced(tacs, _SUPPORT_POINT_COUNT), scan_parameters, settings)
    pilot_supports = list(_select_pilot_supports(pilot, model, slowest_rate, rng))
    if not pilot_supports:
        return ()

    decomposition = make_subspace_decomposition(
        scan_parameters.rate_grid.columns, scan_parameters.weights
    )
    if not scan_parameters.winsoriser:  # otherwise the sample has been winsorised already
        tacs = decomposition.winsorise_tacs(tacs)
    compiled = scan_parameters.apply_voxel_correction(
        scan_parameters.compile_model(model, scan_parameters.delay, prior=None)
    )
    voxels = make_voxel_sample(compiled, tacs, decomposition, scan_parameters.mean_fit.vb)
    components = _fit_mixture_in_rounds(voxels, pilot_supports, scan_parameters, rng)
    if components:
        supports = _draw_support_points(components, slowest_rate, rng)
        residuals = _compute_unit_residuals(tacs, decomposition)
        voxel_counts = _estimate_independent_voxel_counts(voxels, residuals, supports)
        components = _regularise_components(components, voxel_counts, voxels)
    components = add_defensive_components(components, pilot_supports, slowest_rate, model)
    return tuple(select_supported_components(components, slowest_rate))


def _oversample_rare_uptake(tacs: Array, weights: Array) -> Array:
    """Return a systematic sample of `tacs` in which rare levels of uptake are over-represented.

    Small structures then get their own components. Other voxels lose little, since each voxel's own
    data determine its uptake.
    """
    if len(tacs) <= _MAX_VOXEL_COUNT:
        return tacs
    uptake = tacs @ (weights * tacs.mean(axis=0))
    uptake_range = tuple(np.quantile(uptake, _UPTAKE_QUANTILE_RANGE))
    counts, edges = np.histogram(uptake, _UPTAKE_BIN_COUNT, uptake_range)
    frequencies = np.interp(uptake, (edges[1:] + edges[:-1]) / 2, counts + 1)
    cumulative = np.cumsum(frequencies**-_OVERSAMPLING_EXPONENT)
    levels = (np.arange(_MAX_VOXEL_COUNT) + 0.5) / _MAX_VOXEL_COUNT * cumulative[-1]
    return tacs[np.unique(np.searchsorted(cumulative, levels))]


def _fit_pilot(tacs: Array, scan_parameters: ScanParameters, settings: Settings) -> PosteriorBatch:
    """Sample coarse posteriors of `tacs` under the standard prior, independently of their unit."""
    input_function = scan_parameters.input_function
    weights = scan_parameters.weights
    normalised = replace(
        scan_parameters,
        input_function=input_function.normalise_to_peak(),
        weights=round_mantissa(weights / weights.max(), _PILOT_MANTISSA_BIT_COUNT),
    )
    compiled = normalised.apply_voxel_correction(
        normalised.compile_model(settings.model, normalised.delay, prior=None)
    )
    tacs = round_mantissa(tacs / input_function.peak, _PILOT_MANTISSA_BIT_COUNT)
    return sample_pilot_posterior(
        compiled,
        tacs,
        settings.sampler_options,
        normalised.min_rate,
        effort=_PILOT_EFFORT,
        draw_count=LANES,
    )


def _select_pilot_supports(
    pilot: PosteriorBatch, model: KineticModel, slowest_rate: float, rng: np.random.Generator
) -> Iterator[SupportPoints]:
    """Yield each model order's pilot draws, sampled by the voxels' probabilities of that order."""
    point_count = _SUPPORT_POINT_COUNT // MAX_ORDER
    for order in model.orders:
        component_count = model.count_components(order)
        probabilities = pilot.summary.probability[:, component_count].astype(float)
        if not probabilities.sum() > 0:
            continue
        # Weighted sampling without replacement by exponential keys (Efraimidis and Spirakis, 2006),
        # in which a change to one voxel does not change the keys of any other.
        keys = probabilities[:, None] / rng.exponential(size=(len(probabilities), LANES))
        flat_indices = np.sort(np.argsort(-keys, axis=None)[:point_count])
        voxel_indices, draw_indices = np.divmod(flat_indices, LANES)
        draws = pilot.draws[voxel_indices, component_count - 1, :, draw_indices]
        log_phi = np.log(draws[:, PHI : PHI + component_count] + 1e-9)
        points = np.column_stack([draws[:, LOG_RATE : LOG_RATE + order], log_phi]).astype(float)
        points = points[is_in_prior_support(points, order, slowest_rate)]
        if len(points):
            weights = np.full(len(points), probabilities.mean() / point_count + 1e-12)
            yield SupportPoints(order, points, weights)


def _fit_mixture_in_rounds(
    voxels: VoxelSample,
    supports: list[SupportPoints],
    scan_parameters: ScanParameters,
    rng: np.random.Generator,
) -> list[MixtureComponent]:
    """Alternate between weighting `supports` by EM and redrawing them from a fitted mixture."""
    slowest_rate = scan_parameters.slowest_rate
    averaged_supports: list[SupportPoints] = []
    for round_index in range(_ROUND_COUNT):
        if round_index > 0:
            components = _fit_mixture(supports, slowest_rate)
            if not components:
                return []
            supports = _draw_support_points(components, slowest_rate, rng)
        supports = _reweight_supports(voxels, supports, scan_parameters.rate_bounds)
        if round_index >= _ROUND_COUNT - _AVERAGED_ROUND_COUNT:
            averaged_supports += [
                replace(support, weights=support.weights / _AVERAGED_ROUND_COUNT)
                for support in supports
            ]
    return _fit_mixture(averaged_supports, slowest_rate)


def _reweight_supports(
    voxels: VoxelSample, supports: list[SupportPoints], rate_bounds: MinRateDistribution
) -> list[SupportPoints]:
    """Return `supports` with the weights that maximise the voxels' penalised likelihood."""
    sizes = [len(support.weights) for support in supports]
    penalties = np.repeat([_ORDER_PENALTIES[support.order] for support in supports], sizes)
    if rate_bounds:
        slowest_rates = np.exp(np.concatenate([support.points[:, 0] for support in supports]))
        penalties -= _BOUND_PENALTY_EXPONENT * np.log(compute_bound_cdf(rate_bounds, slowest_rates))
    all_weights = voxels.estimate_weights(supports, penalties, _EM_ITERATION_COUNT)
    weights_by_support = np.split(all_weights, np.cumsum(sizes)[:-1])
    return [
        replace(support, weights=weights)
        for support, weights in zip(supports, weights_by_support, strict=True)
    ]


def _fit_mixture(supports: list[SupportPoints], slowest_rate: float) -> list[MixtureComponent]:
    """Fit a Gaussian mixture to the weighted points of each model order."""
    components = []
    for order in sorted({support.order for support in supports}):
        same_order = [support for support in supports if support.order == order]
        points = np.vstack([support.points for support in same_order])
        weights = np.concatenate([support.weights for support in same_order])
        components += fit_gaussian_mixture(
            order, points, weights, _MIN_COMPONENT_SDS[order], _MAX_FITTED_COMPONENT_COUNT
        )
    return select_supported_components(components, slowest_rate)


def _draw_support_points(
    components: list[MixtureComponent], slowest_rate: float, rng: np.random.Generator
) -> list[SupportPoints]:
    """Draw points from each component, in proportion to the square root of its weight.

    A light component thus gets more than its fraction of the points, each with less weight.
    """
    sqrt_weights = np.sqrt([component.weight for component in components])
    fractions = sqrt_weights / sqrt_weights.sum()
    component_rngs = rng.spawn(1)[0].spawn(len(components))
    supports = []
    for component, fraction, component_rng in zip(
        components, fractions, component_rngs, strict=True
    ):
        count = math.ceil(_SUPPORT_POINT_COUNT * fraction)
        points = draw_in_support(component, slowest_rate, count, component_rng)
        weights = np.full(count, component.weight / count)
        supports.append(SupportPoints(component.order, points, weights))
    return supports


def _compute_unit_residuals(tacs: Array, decomposition: SubspaceDecomposition) -> Array:
    """Return each TAC's projection on the noise subspace, scaled to unit norm and then centred."""
    residuals = tacs @ decomposition.noise_basis
    residuals /= np.linalg.norm(residuals, axis=1, keepdims=True) + 1e-30
    return residuals - residuals.mean(axis=0)


def _estimate_independent_voxel_counts(
    voxels: VoxelSample, unit_residuals: Array, supports: list[SupportPoints]
) -> Array:
    """Return the effective number of independent voxels that belong to each of `supports`.

    The mean of n independent unit residuals has a squared norm of 1 / n. Adjacent voxels have
    correlated noise, so the component of a small structure may describe only that noise.
    """
    responsibilities = voxels.compute_responsibilities(supports)
    mean_residuals = responsibilities.T @ unit_residuals / responsibilities.sum(axis=0)[:, None]
    return 1 / (np.sum(mean_residuals**2, axis=1) + 1e-9)


def _regularise_components(
    components: list[MixtureComponent], independent_voxel_counts: Array, voxels: VoxelSample
) -> list[MixtureComponent]:
    """Shrink or drop the components that few independent voxels support, and broaden the rest."""
    shrinkage_factors = 1 / (
        1 + (_HALF_WEIGHT_VOXEL_COUNT / independent_voxel_counts) ** _SHRINKAGE_EXPONENT
    )
    has_three_tissues = np.array([component.order == MAX_ORDER for component in components])
    weights = [component.weight for component in components]
    if np.dot(shrinkage_factors * has_three_tissues, weights) < _MIN_THREE_TISSUE_WEIGHT:
        shrinkage_factors[has_three_tissues] = 0.0
    return [
        make_mixture_component(
            component.order,
            factor * component.weight,
            np.array(component.mean),
            _inflate_covariance(component, voxels),
        )
        for component, factor in zip(components, shrinkage_factors, strict=True)
        if factor > _MIN_SHRINKAGE_FACTOR
    ]


def _inflate_covariance(component: MixtureComponent, voxels: VoxelSample) -> Array:
    """Return the component's covariance, with two terms added to that of its log amplitudes.

    One restores the spread in scale that each support point represented. The other is a multiple of
    one voxel's posterior covariance given its rates. A narrower component would add little to the
    outcome's accuracy, and would waste most of the sampler's draws.
    """
    order = component.order
    jacobian = voxels.predict_component_tacs(order, np.array(component.mean)[None])[0]
    information = jacobian @ jacobian.T / np.median(voxels.noise_variances)
    posterior_covariance = np.linalg.inv(
        information + np.eye(len(jacobian)) / _MAX_LOG_AMPLITUDE_SD**2
    )
    covariance = np.array(component.covariance)
    covariance[order:, order:] += (
        LOG_SCALE_SD**2 + _AMPLITUDE_COVARIANCE_FACTOR * posterior_covariance
    )
    return covariance
