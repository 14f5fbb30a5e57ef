"""Behaviour that is specific to the MCMC sampler and to SMC from the prior."""

import numpy as np
import pytest

from petfit.qc.flags import Flag
from scripts import repeat_paper
from tests import studies
from tests.monte_carlo import LIGHT_SMC_PRIOR, assert_evidence_errors, make_jittered_copies

TAC = studies.solve_ode(0.3, 0.15, (0.06, 0.04), vb=0.05)[0]
TACS = studies.add_noise(TAC, 0.15, 12)


def fit_with_fixed_prior(tacs, **options):
    return studies.fit_with_blood(
        tacs, config="fixed", delay=0, weight=studies.FRAME_WEIGHTS, **options
    )


def test_mcmc_tunes_acceptance_and_reports_mixing():
    # One chain's variance ratio is noisy, so its median needs many TACs.
    result = fit_with_fixed_prior(studies.add_noise(TAC, 0.15, 100), sampler="mcmc")
    assert np.mean((result.mcmc_acceptance > 0.2) & (result.mcmc_acceptance < 0.3)) > 0.9
    assert 1 < np.median(result.mcmc_rhat) < 1.1
    assert np.median(result.mcmc_variance_ratio) == pytest.approx(1, abs=0.15)
    short_result = fit_with_fixed_prior(TACS, sampler="mcmc", mcmc={"iterations": 100})
    assert np.median(short_result.mcmc_ess) < np.median(result.mcmc_ess) / 3
    assert np.all(short_result.flags & Flag.SAMPLER_SHORT)


def test_mcmc_ess_predicts_monte_carlo_variance():
    tacs = make_jittered_copies(TACS, 100)
    options = {"order_prior": [1, 0, 0], "vd_statistic": "mean"}
    result = fit_with_fixed_prior(tacs, sampler="mcmc", **options)
    posterior_variance = np.mean(fit_with_fixed_prior(tacs, effort=3, **options).vd_sd ** 2, axis=0)
    expected = posterior_variance / result.mcmc_ess[..., 0].mean(axis=0)
    ratio = np.mean(result.vd_by_order[..., 0].var(axis=0, ddof=1) / expected)
    # The ESS is slightly too high: longer runs give 1.19. This ratio's standard error is 0.06.
    assert 0.93 < ratio < 1.45


# Measured: 0.21 and 0.14, with standard errors of 0.017 and 0.011 at four repeats.
@pytest.mark.parametrize("schedule, rms", [("adaptive", 0.29), ("power", 0.19)])
def test_smc_prior_schedule_gives_unbiased_direct_and_path_evidence(schedule, rms):
    tacs = make_jittered_copies(TACS, 4)
    expected = fit_with_fixed_prior(tacs, effort=30).log_evidence.mean(axis=0)
    smc_prior = LIGHT_SMC_PRIOR | {"schedule": schedule}
    maps = fit_with_fixed_prior(tacs, sampler="smc-prior", smc_prior=smc_prior).maps
    for name in ("log_evidence", "log_evidence_path"):
        assert_evidence_errors(maps[name] - expected, rms=rms)
        with pytest.raises(AssertionError, match="bias"):
            assert_evidence_errors(maps[name] - expected + 0.2, rms=rms)


def test_smc_prior_flags_schedule_with_too_few_steps():
    smc_prior = {"schedule": "power", "steps": 3}
    result = fit_with_fixed_prior(TACS[:3], sampler="smc-prior", smc_prior=smc_prior)
    assert np.all(result.flags & Flag.SAMPLER_SHORT)


@pytest.mark.parametrize("sampler", ["mcmc", "smc-prior"])
def test_voxel_result_is_independent_of_preceding_voxels(sampler):
    first_maps = fit_with_fixed_prior(TACS[:3], sampler=sampler, workers=1).maps
    second_maps = fit_with_fixed_prior(TACS[2:4], sampler=sampler, workers=2).maps
    for name, values in first_maps.items():
        np.testing.assert_array_equal(values[2], second_maps[name][0], name)


def test_repeat_paper_script_runs_on_demo_input(capsys):
    repeat_paper.main(["--count", "10", "--seeds", "2"], standalone_mode=False)
    tables = capsys.readouterr().out
    assert tables.count("Table") == 5
    assert float(tables.partition("| Vague | ")[2].split()[0]) < 0.01
