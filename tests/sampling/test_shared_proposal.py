"""Voxels that share a proposal, against the same voxels sampled individually."""

from dataclasses import replace

import numpy as np
import pytest

from petfit.estimation.empirical_bayes.learning import select_prior
from petfit.inference.batches import group_by_model
from petfit.inference.plan import make_fit_plan
from petfit.inference.scan_analysis import analyse_scan
from petfit.input_models.blood import ArterialInput
from petfit.io.settings import load_settings
from petfit.jit.structs import get_columns, get_records
from petfit.models.responses.basis import evaluate_responses
from petfit.models.responses.subspace import make_model_subspace
from petfit.sampling import posterior
from petfit.sampling.shared_proposal.sampler import NO_DRAWS, DrawRequest
from petfit.simulation.smooth_phantom import make_smooth_phantom
from scripts import phantoms
from scripts.shared_proposals import compute_posterior_errors, make_image_tacs


def prepare_sampling(tacs, input_function, preset="default", **overrides):
    """Return a scan's SamplerInput and SamplerOptions."""
    settings = load_settings(preset, overrides)
    analysis = analyse_scan(tacs, ArterialInput(input_function, recordings=[]), settings)
    prior = select_prior(analysis.parameters, settings, is_regional=False)
    plan = make_fit_plan(analysis, settings, prior)
    return next(group_by_model(plan.context, plan.batch)).sampler_input, settings.sampler_options


def select_input_rows(sampler_input, row_indices):
    local_factors = sampler_input.local_factors
    if local_factors is not None:
        local_factors = local_factors[row_indices]
    return replace(sampler_input, tacs=sampler_input.tacs[row_indices], local_factors=local_factors)


def select_summary_rows(summary, row_indices):
    return get_columns(get_records(summary)[row_indices])


def compute_rms(values):
    return np.sqrt(np.mean(values**2))


@pytest.fixture(scope="module")
def learned_prior_scan():
    phantom = make_smooth_phantom(6000, 0.2, 0.0, 11)
    tacs = make_image_tacs(phantom.activity, phantom.truth["regions"] > 0)
    return prepare_sampling(tacs, phantom.input_function)


@pytest.fixture(scope="module")
def irreversible_scan():
    phantom = phantoms.simulate_phantom(
        phantoms.PhantomCase("trapped", 0.15, voxel_count=3000, seed=12)
    )
    tacs = make_image_tacs(phantom.activity, phantom.mask)
    return prepare_sampling(tacs, phantom.input_function, "irreversible", prior="standard")


@pytest.mark.parametrize("scan_name", ["learned_prior_scan", "irreversible_scan"])
def test_shared_proposals_are_as_precise_as_individual_sampling(scan_name, request, monkeypatch):
    sampler_input, options = request.getfixturevalue(scan_name)
    sample_posterior = posterior.sample_posterior
    fallback_counts = []

    def count_fallback_rows(model, tacs, *arguments, **keywords):
        fallback_counts.append(len(tacs))
        return sample_posterior(model, tacs, *arguments, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(posterior, "sample_posterior", count_fallback_rows)
        summary = sampler_input.sample(options, NO_DRAWS).summary
    assert fallback_counts
    assert sum(fallback_counts) < 0.3 * len(sampler_input.tacs)

    row_indices = np.arange(0, len(sampler_input.tacs), 12)
    subset = select_input_rows(sampler_input, row_indices)
    expected = subset.sample_individually(options.derive(effort=10, seed=1)).summary
    actual = select_summary_rows(summary, row_indices)
    individual_errors = compute_posterior_errors(
        subset.sample_individually(options).summary, expected
    )
    for name, errors in compute_posterior_errors(actual, expected).items():
        assert compute_rms(errors) < 1.25 * compute_rms(individual_errors[name]), name
        assert abs(errors.mean()) < 0.04, name
    np.testing.assert_allclose(actual.log_prior_odds, expected.log_prior_odds, atol=1e-4)


def test_voxel_unlike_its_group_matches_individual_sampling(learned_prior_scan):
    """Each such voxel differs from its group only by a very fast or a very slow component."""
    sampler_input, options = learned_prior_scan
    model = sampler_input.compiled
    tacs = sampler_input.tacs.copy()
    frame_count = tacs.shape[1]
    row_indices = np.arange(100, 6000, 300)
    responses = evaluate_responses(model.basis, frame_count, np.array([3.0, 0.012]))
    responses /= np.linalg.norm(responses, axis=1, keepdims=True)
    noise_sd = np.sqrt(make_model_subspace(model).project_tacs(tacs[row_indices]).noise_variance)
    perturbations = 12 * noise_sd[:, None] * responses[row_indices // 300 % 2]
    tacs[row_indices] += perturbations / model.scale[:frame_count]
    perturbed_input = replace(sampler_input, tacs=tacs)

    actual = select_summary_rows(perturbed_input.sample(options, NO_DRAWS).summary, row_indices)
    subset = select_input_rows(perturbed_input, row_indices)
    errors = compute_posterior_errors(
        actual, subset.sample_individually(options.derive(effort=10)).summary
    )
    assert np.abs(errors["median"]).max() < 0.5
    assert np.abs(errors["log evidence"]).max() < 0.5


def test_draws_follow_posterior_and_leave_summary_unchanged(learned_prior_scan):
    sampler_input, options = learned_prior_scan
    row_count = len(sampler_input.tacs)
    draw_medians = np.full((row_count, 3), np.nan)

    def store_medians(row_indices, draws):
        draw_medians[row_indices] = np.median(draws[:, :, -1], axis=-1)

    summary = sampler_input.sample(options, NO_DRAWS).summary
    summary_with_draws = sampler_input.sample(options, DrawRequest(64, store_medians)).summary
    assert get_records(summary_with_draws).tobytes() == get_records(summary).tobytes()
    rows = np.arange(row_count)
    orders = summary.probability.argmax(axis=1)
    errors = draw_medians[rows, orders - 1] - summary.median_outcome[rows, orders]
    z_scores = errors / np.sqrt(summary.outcome_variance[rows, orders])
    assert abs(z_scores.mean()) < 0.03
    assert z_scores.std() < 0.2


def test_subspace_coordinates_preserve_residual_sum_of_squares(learned_prior_scan):
    sampler_input, _ = learned_prior_scan
    tacs = sampler_input.tacs[:200]
    frame_count = tacs.shape[1]
    rates = np.exp(np.random.default_rng(0).uniform(-7, 1, len(tacs)))
    predicted_tacs = 0.2 * evaluate_responses(sampler_input.compiled.basis, frame_count, rates)
    subspace = make_model_subspace(sampler_input.compiled)
    projection = subspace.project_tacs(tacs)
    residuals = projection.coordinates - predicted_tacs @ subspace.axes
    actual = projection.residual_sum_of_squares + np.sum(residuals**2, axis=1)
    expected = np.sum((tacs * subspace.scale - predicted_tacs) ** 2, axis=1)
    assert subspace.axes.shape[1] < frame_count / 2
    np.testing.assert_allclose(actual, expected, rtol=2e-4)
