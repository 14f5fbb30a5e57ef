"""The report of one scan or table, as a self-contained HTML page."""

from collections.abc import Iterator
from functools import singledispatch
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from petfit.diagnostics import WarningCode
from petfit.domains.base import SpatialDomain
from petfit.domains.volume import VolumeDomain
from petfit.inference.inspection import sample_voxel_posterior
from petfit.inference.map_specs import list_map_specs
from petfit.inference.plan import FitPlan
from petfit.inference.result import FitResult
from petfit.inference.scan_analysis import ScanAnalysis
from petfit.models.kinetics.base import VB, KineticModel
from petfit.numerics.arrays import MAX_SAMPLE_SIZE, Array, Maps, select_evenly_spaced
from petfit.qc.flags import FLAG_ADVICE, FLAG_MEANINGS, Flag, format_flags
from petfit.report import map_figures, plotting, posterior_figures, region_figures, scan_figures
from petfit.report.html import render_template
from petfit.report.methods import write_methods_paragraph
from petfit.storage.run_record import RunRecord
from petfit.storage.tables import make_rows

# More would make the page too large. The saved table has every row.
_MAX_TABLE_ROWS = 500
_TYPICAL_EXAMPLE_QUANTILES = {"Low": 0.1, "Median": 0.5, "High": 0.9}

# Each figure, or None if there is nothing to plot, with the key by which the template finds it.
# They are made one at a time, since a figure takes much memory until it is encoded.
type _KeyedFigures = Iterator[tuple[str, Figure | None]]


class _FlagSummary(NamedTuple):
    """One flag, and the number of rows that have it."""

    value: int
    row_count: int
    meaning: str
    advice: str


def render_scan_figures(analysis: ScanAnalysis) -> dict[str, str]:
    """Return the report's figures that need no fit, as data URLs under the template's keys."""
    parameters = analysis.parameters
    figures = {
        key: _embed_figure(scan_figures.plot_blood_samples(parameters, recordings))
        for key, recordings in analysis.input_model.plotted_recordings.items()
    }
    figures["mean"] = _embed_figure(scan_figures.plot_input_and_mean_tac(analysis))
    figures["residuals"] = _embed_figure(scan_figures.plot_residuals_and_noise(parameters))
    if motions := analysis.qc_report.motions:
        figures["motion"] = _embed_figure(scan_figures.plot_head_motion(parameters, motions))
    return figures


def render_report(
    name: str, plan: FitPlan, result: FitResult, record: RunRecord, scan_figure_urls: dict[str, str]
) -> str:
    """Return the HTML report of a fit, with the title `name`.

    `scan_figure_urls` is the result of `render_scan_figures`, which can run during the fit.
    """
    model = result.settings.model
    domain = plan.tacs.domain
    input_model = plan.analysis.input_model
    table = result.regions or {}
    if domain.is_regional:
        table = {"region": plan.region_names, **result.maps}
    result_figure_urls = {
        key: _embed_figure(figure)
        for key, figure in _plot_result_figures(plan, result, table)
        if figure
    }
    return render_template(
        "report.html",
        name=name,
        record=record,
        domain=domain,
        outcome=model.outcome,
        headline_specs=[spec for spec in list_map_specs(result.settings) if spec.symbol],
        delay=input_model.describe_delay(plan.parameters.delay),
        reports_vb=VB in model.averages,
        warnings=record.select_warnings_except(WarningCode.FLAGGED),
        flags=_summarise_flags(record),
        figures=scan_figure_urls | result_figure_urls,
        slice_stacks=_render_slice_stacks(domain, result.maps[model.outcome.name]),
        format_flags=format_flags,
        max_plotted_regions=region_figures.MAX_PLOTTED_REGIONS,
        rows=make_rows({key: column[:_MAX_TABLE_ROWS] for key, column in table.items()}),
        row_count=len(table.get("flags", ())),
        methods=write_methods_paragraph(record, input_model, domain.is_regional),
    )


def _summarise_flags(record: RunRecord) -> list[_FlagSummary]:
    """Return the row count, meaning and advice of each flag that at least one row has."""
    return [
        _FlagSummary(
            value=flag.value,
            row_count=row_count,
            meaning=FLAG_MEANINGS[flag],
            advice=FLAG_ADVICE[flag],
        )
        for flag, row_count in zip(Flag, record.flag_counts.values(), strict=True)
        if row_count
    ]


def _embed_figure(figure: Figure) -> str:
    """Return the figure as the data URL of a PNG image."""
    return plotting.make_data_url(plotting.encode_figure(figure, "png"))


def _plot_result_figures(plan: FitPlan, result: FitResult, table: Maps) -> _KeyedFigures:
    """Yield the figures that need the fit. `table` holds the regional results, or is empty."""
    outcome = result.settings.model.outcome
    if table:
        yield "values", region_figures.plot_region_values(table, outcome)
        yield "fits", region_figures.plot_region_fits(plan)
    if result.stability:
        yield "stability", region_figures.plot_stability(result.stability, outcome)
    yield from _plot_domain_figures(plan.tacs.domain, plan, result)


@singledispatch
def _plot_domain_figures(domain: SpatialDomain, plan: FitPlan, result: FitResult) -> _KeyedFigures:
    """Yield the figures that are specific to the kind of domain. By default there are none."""
    yield from ()


@_plot_domain_figures.register
def _plot_volume_figures(domain: VolumeDomain, plan: FitPlan, result: FitResult) -> _KeyedFigures:
    """Yield the figures of the maps, of any learned prior and of the example voxels."""
    model = result.settings.model
    yield "maps", map_figures.plot_maps(result.maps, model, domain)
    if result.prior and result.prior.mixture_components:
        yield "prior", scan_figures.plot_learned_prior(result.prior, model)
    yield "examples", _plot_examples(plan, result.maps)


@singledispatch
def _render_slice_stacks(domain: SpatialDomain, values: Array) -> list[map_figures.SliceStack]:
    """Return slices of `values` to page through. By default a domain has none."""
    return []


@_render_slice_stacks.register
def _render_volume_slice_stacks(
    domain: VolumeDomain, values: Array
) -> list[map_figures.SliceStack]:
    return map_figures.render_slice_stacks(values, domain)


def _plot_examples(plan: FitPlan, maps: Maps) -> Figure | None:
    """Sample and plot some typical and some extreme voxels. Return None if none was fitted."""
    model = plan.settings.model
    posteriors_by_title = {}
    for row, reason in _select_example_rows(maps, model).items():
        if posterior := sample_voxel_posterior(plan, row):
            row_name = plan.tacs.domain.describe_row(row)
            title = f"{reason}: {row_name}\n{_format_row_result(maps, model, row)}"
            posteriors_by_title[title] = posterior
    if not posteriors_by_title:
        return None
    parameters = plan.parameters
    return posterior_figures.plot_example_fits(
        posteriors_by_title, parameters.frames, parameters.unit
    )


def _select_example_rows(maps: Maps, model: KineticModel) -> dict[int, str]:
    """Select the voxels to plot as examples, and return each one's caption by its row index.

    Three are at the 10%, 50% and 90% quantiles of the outcome, among the unflagged voxels if there
    are any. Up to three more have the lowest evidence (of the poor fits, if any), the highest
    relative SD, and the highest outcome (of the prior-limited voxels, if any). The result is empty
    if no voxel was fitted.
    """
    values = maps[model.outcome.name]
    flags = maps["flags"]
    is_fitted = np.isfinite(values)
    if not is_fitted.any():
        return {}

    is_typical = flags == 0 if np.any(flags == 0) else is_fitted
    typical_rows = select_evenly_spaced(np.flatnonzero(is_typical), MAX_SAMPLE_SIZE)
    ranked_rows = typical_rows[np.argsort(values[typical_rows])]
    reasons = {
        int(ranked_rows[int(quantile * len(ranked_rows))]): reason
        for reason, quantile in _TYPICAL_EXAMPLE_QUANTILES.items()
    }

    def add_extreme_row(reason: str, candidate_mask: Array, scores: Array) -> None:
        """Add the candidate with the highest score, of those that are not yet examples."""
        scores = np.where(candidate_mask, scores, -np.inf)
        scores[list(reasons)] = -np.inf
        if scores.max() > -np.inf:
            reasons[int(scores.argmax())] = reason

    is_poor_fit = flags & Flag.POOR_FIT.value > 0
    negative_log_evidence = -maps["log_evidence"].max(axis=1)
    if is_poor_fit.any():
        add_extreme_row("Poorly fitted", is_poor_fit, negative_log_evidence)
    else:
        add_extreme_row("Lowest evidence", is_fitted, negative_log_evidence)
    sd = maps[f"{model.outcome.name}_sd"]
    add_extreme_row(
        "Least certain", is_fitted, sd / np.maximum(values - model.outcome_offset, 1e-9)
    )
    is_prior_limited = flags & Flag.PRIOR_LIMITED.value > 0
    if is_prior_limited.any():
        add_extreme_row("Prior-limited", is_prior_limited, values)
    else:
        add_extreme_row("Highest", is_fitted, values)
    return reasons


def _format_row_result(maps: Maps, model: KineticModel, row: int) -> str:
    """Return one row's outcome, interval, most probable order and any flags, for a title."""
    name = model.outcome.name
    interval = f"{maps[f'{name}_lower'][row]:.3g} to {maps[f'{name}_upper'][row]:.3g}"
    order = plotting.format_tissue_count(maps["model_order"][row])
    text = f"{maps[name][row]:.3g} ({interval}), {order}"
    flags = maps["flags"][row]
    return f"{text}, flags {flags}" if flags else text
