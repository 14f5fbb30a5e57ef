"""Everything that is decided for a scan before its TACs are fitted."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from petfit.config.settings import Settings
from petfit.data.estimate import Estimate
from petfit.data.tacs import TacData
from petfit.domains.base import TableDomain
from petfit.estimation.empirical_bayes.order_transitions import estimate_order_transition_matrix
from petfit.estimation.scan_parameters import ScanParameters
from petfit.execution.threads import run_concurrently
from petfit.inference.batch_fit import fit_regional_tacs
from petfit.inference.batches import TacBatch
from petfit.inference.context import FitContext, make_delay_models, make_regional_context
from petfit.inference.derived_outcomes import make_vd_estimate
from petfit.inference.scan_analysis import ScanAnalysis
from petfit.models.priors.learned import LearnedPrior
from petfit.numerics.arrays import Array, unmask_values
from petfit.spatial.local_prior import LocalPriors, LocalPriorSummary, learn_local_priors
from petfit.spatial.regularisation import SpatialRegularisation, make_spatial_regularisation

# High, because the Monte Carlo error of the reference's V_D enters every BP_ND.
_REFERENCE_EFFORT = 20.0


@dataclass(frozen=True, kw_only=True)
class FitPlan:
    """An analysed scan with its prior, ready to be fitted by `fit_batch(context, batch)`."""

    analysis: ScanAnalysis
    prior: LearnedPrior | None  # None for a custom prior, and in a regional plan
    context: FitContext
    batch: TacBatch  # all of the scan's rows
    regularisation: SpatialRegularisation | None = None
    local_prior_summary: LocalPriorSummary | None = None

    @property
    def tacs(self) -> TacData:
        """The scan's TACs."""
        return self.analysis.tacs

    @property
    def parameters(self) -> ScanParameters:
        """What the TACs share. Unlike the context's copy, it has the arrays by row."""
        return self.analysis.parameters

    @property
    def settings(self) -> Settings:
        """The settings of the fit."""
        return self.context.settings

    @property
    def region_names(self) -> Array:
        """The name of each row of `regional_plan`, as an array of Python strings."""
        return np.array(self.regional_plan.tacs.domain.row_names, object)

    @cached_property
    def regional_plan(self) -> FitPlan:
        """The plan for the scan's regions, each with its own error model and no learned prior.

        The regions are the labels if there are any, else a few separate TACs, else the whole mask.
        """
        if self.tacs.domain.is_regional:
            return self
        names, batch = _make_regions(self.analysis, self.settings)
        tacs = TacData(batch.tacs, self.tacs.acquisition, TableDomain(names))
        context = make_regional_context(
            self.analysis, self.settings, batch.delays, self.context.reference_vd
        )
        return FitPlan(
            analysis=self.analysis._replace(tacs=tacs), prior=None, context=context, batch=batch
        )


def make_fit_plan(
    analysis: ScanAnalysis, settings: Settings, prior: LearnedPrior | None
) -> FitPlan:
    """Build the models of a scan's TACs under `prior`, which is None if the prior is a custom one.

    This also runs any spatial denoising, learns any local prior, and fits any reference's V_D.
    """
    parameters = analysis.parameters
    has_voxel_mixture = prior and prior.mixture_components and not parameters.has_independent_noise
    mixture_prior = prior if has_voxel_mixture else None
    spatial, order_transitions = run_concurrently(
        lambda: _apply_spatial_model(analysis, settings, mixture_prior),
        lambda: _estimate_order_transitions(parameters, settings, mixture_prior),
    )
    batch, regularisation, local_priors = spatial
    knots = local_priors.knots if local_priors else None
    context = FitContext(
        parameters=parameters.remove_row_arrays(),
        settings=settings,
        sampler_options=settings.sampler_options,
        scan_flags=analysis.qc_report.scan_flags,
        delay_models=make_delay_models(parameters, settings, parameters.delays, prior, knots),
        has_independent_noise=parameters.has_independent_noise,
        rescaling=regularisation.denoised.rescaling if regularisation else None,
        order_transitions=order_transitions,
        reference_vd=_fit_reference_vd(analysis, settings),
    )
    return FitPlan(
        analysis=analysis,
        prior=prior,
        context=context,
        batch=batch,
        regularisation=regularisation,
        local_prior_summary=local_priors.summary if local_priors else None,
    )


class _SpatialModel(NamedTuple):
    """All of a scan's rows, with what their neighbours contribute to them."""

    batch: TacBatch
    regularisation: SpatialRegularisation | None = None
    local_priors: LocalPriors | None = None


def _apply_spatial_model(
    analysis: ScanAnalysis, settings: Settings, mixture_prior: LearnedPrior | None
) -> _SpatialModel:
    """Denoise the TACs or learn local priors. Doing both would use the neighbours' data twice."""
    tacs = analysis.tacs
    parameters = analysis.parameters
    batch = TacBatch(tacs.values, parameters.delays)
    if settings.spatial:
        regularisation = make_spatial_regularisation(tacs, parameters)
        denoised = regularisation.denoised
        usable_mask = parameters.usable_mask
        batch = replace(
            batch,
            denoised_components=unmask_values(denoised.components, usable_mask),
            noise_reduction_levels=unmask_values(denoised.noise_reduction_levels, usable_mask),
        )
        return _SpatialModel(batch, regularisation=regularisation)
    if mixture_prior and settings.local_prior and tacs.domain.has_neighbours:
        local_priors = learn_local_priors(tacs, parameters, settings.model, mixture_prior)
        batch = replace(batch, local_factors=local_priors.factors)
        return _SpatialModel(batch, local_priors=local_priors)
    return _SpatialModel(batch)


def _estimate_order_transitions(
    parameters: ScanParameters, settings: Settings, mixture_prior: LearnedPrior | None
) -> Array | None:
    """Return the order transition matrix, which only a prior that separates tissues needs."""
    if mixture_prior is None or not settings.model.separates_tissues:
        return None
    return estimate_order_transition_matrix(parameters, settings, mixture_prior)


def _fit_reference_vd(analysis: ScanAnalysis, settings: Settings) -> Estimate | None:
    """Fit the reference TAC, if every V_D is to be divided by its V_D."""
    reference = analysis.parameters.reference
    if not settings.has_reference_ratio or not reference:
        return None
    reference_settings = settings.make_auxiliary(effort=_REFERENCE_EFFORT, sampler="smc")
    tacs = reference.source.values[None].astype(np.float32)
    batch = TacBatch(tacs, np.array([analysis.parameters.delay]))
    return make_vd_estimate(fit_regional_tacs(analysis, reference_settings, batch))


class _Regions(NamedTuple):
    """The name of each region, and a batch of the regions' mean TACs and delays."""

    names: list[str]
    batch: TacBatch


def _make_regions(analysis: ScanAnalysis, settings: Settings) -> _Regions:
    """Return the regions that `FitPlan.regional_plan` describes."""
    tacs = analysis.tacs
    parameters = analysis.parameters
    if tacs.labels is not None:
        return _average_labelled_regions(tacs, parameters, settings.has_local_delay)
    row_names = tacs.domain.row_names
    if parameters.has_independent_noise and row_names is not None:
        return _Regions(row_names, TacBatch(tacs.values, parameters.delays))
    mean_tac = tacs.values.mean(axis=0, dtype=float, where=parameters.usable_mask[:, None])
    return _Regions(["mask"], TacBatch(mean_tac[None], np.full(1, parameters.delay)))


def _average_labelled_regions(
    tacs: TacData, parameters: ScanParameters, has_local_delay: bool
) -> _Regions:
    """Return each label's mean TAC and median delay, over its usable voxels."""
    rows_by_label = tacs.group_rows_by_label()
    names = [tacs.label_names.get(label) or str(label) for label in rows_by_label]
    mean_tacs = tacs.compute_region_means(
        np.array(list(rows_by_label), int), parameters.usable_mask
    )
    delays = np.full(len(names), parameters.delay)
    if has_local_delay:
        for index, row_indices in enumerate(rows_by_label.values()):
            usable_indices = row_indices[parameters.usable_mask[row_indices]]
            if len(usable_indices):
                delays[index] = np.median(parameters.delays[usable_indices])
    return _Regions(names, TacBatch(mean_tacs, delays))
