"""The samplers, against references that share none of their code."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from click.testing import CliRunner
from scipy import stats
from scipy.special import logsumexp

from petfit.sampling import posterior
from scripts import calibration, reference_error
from tests import studies
from tests.models.likelihoods import LOG_RATE_RANGE, iterate_tissue_tacs
from tests.monte_carlo import (
    LIGHT_SMC_PRIOR,
    assert_evidence_errors,
    assert_outcome_errors,
    make_jittered_copies,
)
from tests.sampling.references import measure_signed_errors

ROOT_DIRECTORY = Path(__file__).parents[2]
# So noisy that draws from the prior cover its posterior.
NOISY_TAC = studies.add_noise(studies.solve_ode(0.2, 0.1, (0.05, 0.05), vb=0.05)[0], 1.2, 1)[0]
LOG_SIGMA_WIDTH = 2.0  # of the range that is drawn from; the prior density of log sigma is 1


class BruteForcePosterior(NamedTuple):
    log_evidence: float
    log_evidence_error: float  # a standard error, as is `mean_vd_error`
    mean_vd: float
    mean_vd_error: float
    vd_sd: float


def summarise_draws(log_likelihood, vd):
    weights = np.exp(log_likelihood - logsumexp(log_likelihood))
    squared_deviations = (vd - weights @ vd) ** 2
    return BruteForcePosterior(
        log_evidence=logsumexp(log_likelihood) + np.log(LOG_SIGMA_WIDTH / len(vd)),
        log_evidence_error=np.sqrt(weights @ weights),
        mean_vd=weights @ vd,
        mean_vd_error=np.sqrt(weights**2 @ squared_deviations),
        vd_sd=np.sqrt(weights @ squared_deviations),
    )


def integrate_over_prior(tac, order, draw_count=400_000):
    """Return the posterior of one order from draws from the prior, for t and for normal errors."""
    rng = np.random.default_rng(order)
    log_rates = rng.uniform(*LOG_RATE_RANGE, (draw_count, order))
    k1 = np.exp(rng.uniform(np.log(0.001), np.log(5), (draw_count, 1)))
    phi = k1 * rng.dirichlet(np.ones(order), draw_count)
    vb = 1 / rng.uniform(1 / 1.05, 20, (draw_count, 1)) - 0.05
    typical_sigma = np.sqrt(np.mean(studies.FRAME_WEIGHTS * np.diff(tac, prepend=0) ** 2) / 2)
    sigma = typical_sigma * np.exp(LOG_SIGMA_WIDTH * rng.uniform(-0.45, 0.55, draw_count))
    nu = 1 / rng.uniform(0, 0.5, draw_count)

    # Each density is its value at a residual of 0 times a kernel, which alone varies by frame.
    blood_tac = studies.solve_ode(0, 1, vb=1)[0]
    normal_log_kernel, t_log_kernel = np.empty((2, draw_count))
    for rows, tissue_tacs in iterate_tissue_tacs(phi, log_rates):
        residuals = tac - (1 - vb[rows]) * tissue_tacs - vb[rows] * blood_tac
        squared_z = residuals**2 * studies.FRAME_WEIGHTS / sigma[rows, None] ** 2
        normal_log_kernel[rows] = -squared_z.sum(axis=1) / 2
        t_log_kernel[rows] = -(nu[rows] + 1) / 2 * np.log1p(squared_z / nu[rows, None]).sum(axis=1)
    log_jacobian = np.log(studies.FRAME_WEIGHTS).sum() / 2 - len(tac) * np.log(sigma)
    log_densities = {
        "t": t_log_kernel + len(tac) * stats.t.logpdf(0, nu),
        "normal": normal_log_kernel + len(tac) * stats.norm.logpdf(0),
    }
    vd = np.sum(phi / np.exp(log_rates), axis=1)
    return {
        errors: summarise_draws(log_density + log_jacobian, vd)
        for errors, log_density in log_densities.items()
    }


@pytest.fixture(scope="module")
def brute_force():
    """The posteriors of NOISY_TAC, indexed by order and then by error distribution."""
    return [integrate_over_prior(NOISY_TAC, order) for order in range(4)]


EFFORTS = {"smc": 30, "mcmc": 4, "smc-prior": 4}
# At those efforts, the Monte Carlo SD of one fit's log evidence at its noisiest order.
LOG_EVIDENCE_SDS = {"smc": 0.017, "mcmc": 0.04, "smc-prior": 0.08}
MEAN_VD_SD = 0.043  # the same for V_D, in posterior SDs, for the noisiest sampler


def assert_matches_brute_force(brute_force, errors, sampler, **overrides):
    """Assert that the mean of many fits matches, within its own and the reference's errors."""
    repeat_count = 32
    result = studies.fit_with_blood(
        make_jittered_copies(NOISY_TAC, repeat_count),
        config="fixed",
        delay=0,
        vd_statistic="mean",
        null_order="blood",
        weight=studies.FRAME_WEIGHTS,
        errors=errors,
        sampler=sampler,
        effort=EFFORTS[sampler],
        smc_prior=LIGHT_SMC_PRIOR,
        **overrides,
    )
    log_evidence = np.c_[result.maps["log_evidence_0"], result.log_evidence].mean(axis=0)
    vd = np.r_[0, result.vd_by_order.mean(axis=0)]
    fit_error = LOG_EVIDENCE_SDS[sampler] / np.sqrt(repeat_count)
    for order, posteriors in enumerate(brute_force):
        expected = posteriors[errors]
        limit = 4 * np.hypot(expected.log_evidence_error, fit_error)
        assert limit < 0.085
        assert log_evidence[order] == pytest.approx(expected.log_evidence, abs=limit), "evidence"
        # The reference has the same error on every processor, up to 2.5 of its standard errors.
        # Adding the two terms leaves the fits their full four.
        limit = 3 * expected.mean_vd_error + 4 * expected.vd_sd * MEAN_VD_SD / np.sqrt(repeat_count)
        assert vd[order] == pytest.approx(expected.mean_vd, abs=limit), "V_D"


@pytest.mark.parametrize("sampler", EFFORTS)
@pytest.mark.parametrize("errors", ["t", "normal"])
def test_evidence_and_mean_vd_match_brute_force(brute_force, errors, sampler):
    assert_matches_brute_force(brute_force, errors, sampler)


@pytest.mark.parametrize("errors", ["t", "normal"])
def test_brute_force_detects_wrong_prior_bound(brute_force, errors):
    with pytest.raises(AssertionError, match=r"evidence|V_D"):
        assert_matches_brute_force(brute_force, errors, "smc", slowest_rate=0.0045)


@pytest.mark.parametrize("errors", ["t", "normal"])
def test_default_sampler_passes_calibration(errors):
    p_values, bin_counts = calibration.run_calibration(6000, errors, seed=0)
    assert bin_counts.sum() > 3000
    assert min(p_values.values()) > calibration.SIGNIFICANCE_LEVEL, p_values


def test_sabotaged_sampler_fails_calibration():
    arguments = ["--count", "6000", "--sabotage"]
    result = CliRunner().invoke(calibration.main, arguments, catch_exceptions=False)
    assert result.exit_code == 0
    assert "Calibration fails" in result.stdout


REPEAT_COUNTS = {"smc": 600, "mcmc": 16, "smc-prior": 12}
# Limits on the root mean square error of log evidence, and of V_D in posterior SDs. Each is at
# least four standard errors, at those repeats, above the error measured in a longer run. Two
# allow for rare large errors: under paper-vague, smc is 2 nats low in up to 4 of 1,000 fits, and
# under the paper's priors mcmc's mean V_D can be about 1 SD out.
RMS_LIMITS = {
    ("fixed", "t"): {"smc": (0.08, 0.095), "mcmc": (0.065, 0.075), "smc-prior": (0.28, 0.062)},
    ("paper-vague", "t"): {"smc": (0.105, 0.072), "mcmc": (0.085, 0.2), "smc-prior": (0.27, 0.06)},
    ("paper-vague", "normal"): {
        "smc": (0.105, 0.047),
        "mcmc": (0.055, 0.2),
        "smc-prior": (0.3, 0.06),
    },
    ("paper-informative", "t"): {
        "smc": (0.047, 0.058),
        "mcmc": (0.055, 0.15),
        "smc-prior": (0.28, 0.06),
    },
    ("paper-informative", "normal"): {
        "smc": (0.04, 0.052),
        "mcmc": (0.055, 0.2),
        "smc-prior": (0.3, 0.065),
    },
}


def assert_matches_references(evidence_errors, vd_errors, case, sampler):
    evidence_limit, vd_limit = RMS_LIMITS[case][sampler]
    # The references' own errors leave mean errors of up to 0.01 in both. In this one case, smc
    # is also 0.022 low at the default effort.
    allowance = 0.03 if (*case, sampler) == ("paper-vague", "t", "smc") else 0.015
    assert_evidence_errors(evidence_errors, rms=evidence_limit, allowance=allowance)
    assert_outcome_errors(vd_errors, rms=vd_limit)


def test_smc_prior_evidence_is_precise_with_default_settings(shared):
    evidence_errors, _ = measure_signed_errors(shared, "fixed", "t", 2, sampler="smc-prior")
    assert_evidence_errors(evidence_errors, rms=0.2)


@pytest.mark.parametrize("case", reference_error.CASES, ids="-".join)
@pytest.mark.parametrize("sampler", REPEAT_COUNTS)
def test_sampler_matches_reference_posteriors(shared, case, sampler):
    evidence_errors, vd_errors = measure_signed_errors(
        shared, *case, REPEAT_COUNTS[sampler], sampler=sampler, smc_prior=LIGHT_SMC_PRIOR
    )
    assert_matches_references(evidence_errors, vd_errors, case, sampler)
    # The same fits must fail with a small added bias. Evidence from smc-prior is too noisy for a
    # bias of 0.1 to be detected every time in the paper's few TACs.
    bias = 0.2 if sampler == "smc-prior" and case[0] != "fixed" else 0.1
    for evidence_bias, vd_bias in [(bias, 0), (-bias, 0), (0, 0.1), (0, -0.1)]:
        with pytest.raises(AssertionError, match="bias"):
            assert_matches_references(
                evidence_errors + evidence_bias, vd_errors + vd_bias, case, sampler
            )


@pytest.mark.parametrize(
    "perturbation", [{"input_scale": 1.003}, {"slowest_rate": 0.005}, {"effort": 0.7}], ids=str
)
def test_reference_posteriors_detect_perturbed_fit(shared, perturbation):
    errors = measure_signed_errors(shared, "fixed", "t", 100, **perturbation)
    with pytest.raises(AssertionError, match="exceeds"):
        assert_matches_references(*errors, ("fixed", "t"), "smc")


def test_reference_error_script_measures_same_error(shared):
    # Two seeds measure 0.076 and 0.091 to about 0.007.
    error = reference_error.measure_error(shared, "fixed", "t", 2)
    assert (error.log_evidence, error.vd) == pytest.approx((0.076, 0.091), abs=0.035)


def test_curves_reproduces_published_evidence(shared, cli):
    directory = shared / "data/diprenorphine"
    inputs = [directory / "published_curve.tsv", "--input", directory / "input.csv"]
    options = ["--config", ROOT_DIRECTORY / "configs/custom-prior.toml", "--effort", 5, "--json"]
    (row,) = json.loads(cli("curves", *inputs, *options).stdout)["results"]
    actual = np.array([row[f"log_evidence_{order}"] for order in (1, 2, 3)])
    # Over seeds, the errors have SDs of 0.002, 0.004 and 0.015, and means of up to 0.007.
    assert np.all(np.abs(actual - [-40.83, -39.13, -41.82]) < [0.015, 0.025, 0.08])


def test_tempered_smc_matches_reference_posteriors(shared, monkeypatch):
    # The target ESS is twice the particle capacity, so every order falls back to tempered SMC.
    monkeypatch.setattr(posterior, "_PARTICLES_PER_TARGET_ESS", 0.5)
    evidence_errors, vd_errors = measure_signed_errors(
        shared, "fixed", "t", 12, effort=50, smc={"effective_size": 200}
    )
    # Measured: 0.045 and 0.038, each to 0.001. Most of that is the references' own error.
    assert_evidence_errors(evidence_errors, rms=0.052)
    assert_outcome_errors(vd_errors, rms=0.045)


def test_effort_lowers_monte_carlo_error():
    tacs = studies.add_noise(studies.solve_ode(0.3, 0.15, (0.05, 0.04), vb=0.05)[0], 0.1, 50)

    def measure_seed_difference_sd(effort):
        first, second = (studies.fit_with_blood(tacs, effort=effort, seed=seed) for seed in (1, 2))
        return np.std(first.log_evidence - second.log_evidence)

    # The ratio of the SDs is 0.27, with a standard error of 0.03.
    assert measure_seed_difference_sd(9) < 0.5 * measure_seed_difference_sd(1)
