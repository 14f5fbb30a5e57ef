"""The reference-tissue models, against TACs and evidence that share none of their code."""

import numpy as np
import pytest
from scipy.special import gammaln, logsumexp

import petfit
from petfit import InputError
from petfit.diagnostics import WarningCode
from petfit.estimation.reference_kinetics import estimate_pilot_posterior, refine_posterior
from scripts import binding
from tests import studies
from tests.models.likelihoods import LOG_RATE_RANGE, iterate_tissue_tacs
from tests.monte_carlo import make_jittered_copies
from tests.references import ONE_TISSUE, TWO_TISSUES, fit_with_reference, make_target_tacs

DVR = np.array([0.8, 1.2, 2.0, 4.0])
R1 = np.array([0.5, 1.0, 0.9, 1.2])
FRAME_INDICES = np.arange(len(studies.FRAME_END))
REFERENCE_TAC, TARGET_TACS = map(np.array, make_target_tacs(ONE_TISSUE))


def add_independent_noise(tacs, noise):
    return np.array([studies.add_noise(tac, noise, 1, seed)[0] for seed, tac in enumerate(tacs)])


@pytest.mark.parametrize("kinetics", [ONE_TISSUE, TWO_TISSUES], ids=["one tissue", "two tissues"])
@pytest.mark.parametrize("missing_frames", [(), (19, 20, 21)], ids=["no gap", "gap"])
def test_noise_free_fit_recovers_dvr_and_reference_tissue_count(kinetics, missing_frames):
    reference, tacs = make_target_tacs(kinetics)
    result = fit_with_reference(np.array(tacs), reference, ~np.isin(FRAME_INDICES, missing_frames))
    np.testing.assert_allclose(result.bp + 1, DVR, rtol=0.005)
    np.testing.assert_allclose(result.r1, R1, rtol=0.03)
    assert (result.bp_probability > 0.5).tolist() == [False, True, True, True]
    assert not result.diagnostics
    assert not {"vd", "k1", "vb"} & result.maps.keys()
    two_tissue_probability = result.learned["reference"]["two_tissues"]
    assert (two_tissue_probability > 0.5) == (kinetics is TWO_TISSUES)


def test_evidence_matches_draws_from_prior():
    """The virtual input is the plasma times the reference's volume, which the ODE solver takes."""
    k1, k2 = ONE_TISSUE
    tac = studies.add_noise(TARGET_TACS[2], 0.6, 1)[0]
    actual = fit_with_reference(
        make_jittered_copies(tac, 16),
        REFERENCE_TAC,
        k2_prime=k2,
        config="fixed",
        errors="normal",
        weight=studies.FRAME_WEIGHTS,
        effort=4,
    ).log_evidence.mean(axis=0)

    rng = np.random.default_rng(0)
    draw_count = 400_000
    half_count = len(tac) / 2
    for order in (1, 2, 3):
        log_rates = rng.uniform(*LOG_RATE_RANGE, (draw_count, order))
        r1 = 0.001 * 5000 ** rng.random((draw_count, 1))
        phi = r1 * rng.dirichlet(np.ones(order), draw_count)
        rss = np.empty(draw_count)
        for rows, tissue_tacs in iterate_tissue_tacs(k1 / k2 * phi, log_rates):
            rss[rows] = (tissue_tacs - tac) ** 2 @ studies.FRAME_WEIGHTS
        log_likelihood = np.log(0.5) + gammaln(half_count) - half_count * np.log(np.pi * rss)
        expected = logsumexp(log_likelihood) - np.log(draw_count)
        assert actual[order - 1] == pytest.approx(expected, abs=0.06)


def test_irreversible_model_recovers_reference_patlak_slope():
    reference, reference_vd = studies.solve_ode(0.1, 0.1)
    k3_values = np.array([0.01, 0.03, 0.06])
    tacs = np.array([studies.solve_ode(0.1, 0.1, (k3, 1e-12))[0] for k3 in k3_values])
    result = fit_with_reference(tacs, reference, config="irreversible", point_estimates=True)
    expected = 0.1 * k3_values / (0.1 + k3_values) / reference_vd
    np.testing.assert_allclose(result.ki, expected, rtol=0.01)
    assert result.settings.model.outcome.unit == "1/min"
    assert np.isfinite(result.ki_patlak).all()


def test_voxel_bp_has_lower_rmse_than_point_estimates_and_nominal_coverage():
    scores = binding.score_reference_fit(binding.TRACERS["PiB"], 0.25, 50, spatial=False)
    rmse, point_estimate_rmse, coverage, *biases = scores
    assert rmse < point_estimate_rmse
    assert 0.85 <= coverage <= 0.96
    assert np.abs(biases).max() < 0.05


def test_refine_posterior_integrates_narrow_evidence_peak():
    """As under SRTM, the evidence falls steeply below the true k2, and is 25 nats lower above."""
    true_k2 = 0.0713

    def compute_log_evidence(kinetics):
        k2, k3, _ = np.array(kinetics).T
        log_ratio = np.log(k2 / true_k2)
        plateau = np.where(log_ratio > 0, -25 - 10 * log_ratio, -np.inf)
        return np.logaddexp(-0.5 * (log_ratio / 0.01) ** 2, plateau) - 30 * (k3 > 0)

    pilot = estimate_pilot_posterior(compute_log_evidence, one_tissue=False)
    posterior = refine_posterior(compute_log_evidence, pilot)
    assert posterior.point_estimate.k2 == pytest.approx(true_k2, rel=0.005)
    assert posterior.two_tissue_probability < 1e-6
    log_ratios = np.log([draw.k2 / true_k2 for draw in posterior.draws])
    assert np.sqrt(posterior.weights @ log_ratios**2) == pytest.approx(0.01, rel=0.2)


def test_bp_is_invariant_to_activity_unit_and_time_origin():
    reference, tacs = make_target_tacs(TWO_TISSUES, vb=0.04)
    tacs = add_independent_noise(tacs, 0.02)
    expected = fit_with_reference(tacs, reference)
    times = {"frame_start": studies.FRAME_START + 700, "frame_end": studies.FRAME_END + 700}
    actual = petfit.fit(1000 * tacs, reference=1000 * reference, **times)
    assert np.all(np.abs(actual.bp - expected.bp) < 0.4 * expected.bp_sd)  # Monte Carlo error


def test_noisy_reference_increases_shared_sd():
    tacs = add_independent_noise(TARGET_TACS, 0.01)
    clean = fit_with_reference(tacs, REFERENCE_TAC)
    noisy = fit_with_reference(tacs, studies.add_noise(REFERENCE_TAC, 0.04, 1)[0])
    assert np.all(noisy.bp_shared_sd > 2 * clean.bp_shared_sd)


@pytest.mark.parametrize(
    "reference, options, cause",
    [
        (0 * REFERENCE_TAC, {}, "holds no activity"),
        (1000 * REFERENCE_TAC, {}, "in one unit"),
        (2 * studies.solve_ode(0, 1, vb=1)[0], {}, "as blood does"),
        (REFERENCE_TAC, {"frame_selection": slice(13, None)}, "early frames"),
        (REFERENCE_TAC, {"config": "paper-vague"}, "cannot be used with a reference"),
        (REFERENCE_TAC, {"delay": "voxel"}, "cannot be used with a reference"),
        (REFERENCE_TAC, {"suvr": (60, 90)}, "may be in minutes"),
        (REFERENCE_TAC, {"suvr": (3600, 9000)}, "do not cover"),
    ],
)
def test_fit_rejects_invalid_reference_or_option(reference, options, cause):
    with pytest.raises(InputError, match=cause):
        fit_with_reference(TARGET_TACS, reference, **options)


def test_fit_warns_if_reference_has_highest_binding():
    tacs = np.array([REFERENCE_TAC, *TARGET_TACS[:3]])
    result = fit_with_reference(tacs, TARGET_TACS[3], config="fixed", k2_prime=0.1)
    assert WarningCode.REFERENCE_DOUBTFUL in result.warning_codes


def test_fit_excludes_frame_that_is_corrupt_only_in_reference():
    result = fit_with_reference(TARGET_TACS, np.where(FRAME_INDICES == 24, 0.5, 1) * REFERENCE_TAC)
    diagnostic = result.diagnostics[0]
    assert diagnostic.code == WarningCode.FRAME_DAMAGED
    assert diagnostic.sources == ("In the reference",)
    assert diagnostic.frame_numbers == (25,)
    np.testing.assert_allclose(result.bp + 1, DVR, rtol=0.005)


def test_fit_rejects_prior_learned_with_blood():
    prior = studies.fit_with_blood(TARGET_TACS[0]).prior
    with pytest.raises(InputError, match="whose input is blood"):
        fit_with_reference(TARGET_TACS[0], REFERENCE_TAC, prior=prior)


def test_fit_warns_of_missing_decay_correction():
    decay = 0.5 ** ((studies.FRAME_START + studies.FRAME_END) / 2 / 1220)
    result = fit_with_reference(decay * TARGET_TACS, decay * REFERENCE_TAC, k2_prime=0.12)
    assert WarningCode.DECAY_DOUBTFUL in result.warning_codes
