"""The effect of `shared_k1_k2` on V_D in simulated tables. scripts/coupling.py uses more seeds."""

import numpy as np

from scripts import coupling, regional

SEEDS = range(2000, 2005)


def test_coupling_narrows_typical_interval_and_keeps_accuracy_if_k1_k2_is_shared():
    """A single region's interval can widen, so the assertions pool the regions of all tables."""
    case = coupling.make_case(log_k1_k2_sd=0.0)
    tables = [regional.fit_table(case, seed, shared_k1_k2=True) for seed in SEEDS]
    ratios = {
        "Default": coupling.compute_ratios_to_truth(tables, "vd"),
        "Coupled": coupling.compute_ratios_to_truth(tables, "vd_coupled"),
    }
    assert np.isfinite(ratios["Coupled"]).all()

    accuracies = coupling.score_estimators(ratios)
    default, coupled = accuracies["Default"], accuracies["Coupled"]
    assert coupled.half_width < 0.95 * default.half_width
    assert coupled.coverage >= 90
    assert coupled.rmse < 1.25 * default.rmse
