"""Time PETPAL's and NiftyPAD's fits for `scripts.peers`, in their environment, without petfit.

The argument is an .npz file of arrays. The last line of output is JSON: the CPU seconds per TAC and
the estimates, keyed by method.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from niftypad import basis, models
from niftypad.tac import Ref
from petpal.kinetic_modeling import graphical_analysis, tac_fitting
from petpal.kinetic_modeling import reference_tissue_models as reference_models
from petpal.kinetic_modeling import tcms_as_convolutions as compartment_models

_LOGAN_START_MINUTES = 30.0
_TIMEOUT_SECONDS = 5.0  # of CPU time for each method, after which its remaining TACs are skipped

type Estimator = Callable[[np.ndarray], float]  # from one TAC to its V_D or BP_ND


class TimedEstimates(NamedTuple):
    """One method's cost, and its estimates for the TACs that it fitted before the timeout."""

    seconds_per_tac: float
    values: list[float]


def make_plasma_estimators(scan: dict[str, np.ndarray]) -> dict[str, Estimator]:
    """Return the estimators of V_D for a `scan` with a plasma input, keyed by name."""
    frame_minutes = scan["frame_edges"].mean(axis=0) / 60
    plasma_tac = scan["input_tac"]

    def fit_logan(tac: np.ndarray) -> float:
        return graphical_analysis.logan_analysis(
            frame_minutes, plasma_tac, tac, _LOGAN_START_MINUTES
        )[0]

    def fit_two_tissues(tac: np.ndarray) -> float:
        fitter = tac_fitting.TACFitter(
            np.array([scan["blood_time"] / 60, scan["plasma"]]),
            np.array([frame_minutes, tac]),
            tcm_func=compartment_models.gen_tac_2tcm_cpet_from_tac,
        )
        fitter.run_fit()
        k1, k2, k3, k4 = fitter.fit_results[0][:4]
        return k1 / k2 * (1 + k3 / k4)

    return {"PETPAL, Logan": fit_logan, "PETPAL, two tissues": fit_two_tissues}


def make_reference_estimators(scan: dict[str, np.ndarray]) -> dict[str, Estimator]:
    """Return the estimators of BP_ND for a `scan` with a reference tissue, keyed by name."""
    frame_edges = scan["frame_edges"].astype(int)
    frame_minutes = frame_edges.mean(axis=0) / 60
    reference_tac = scan["input_tac"]
    mrtm_fit = reference_models.fit_mrtm_2003_to_tac(
        frame_minutes, scan["high_binding_tac"], reference_tac, 0.0
    )[0]
    k2_prime = reference_models.calc_k2prime_from_mrtm_2003_fit(mrtm_fit)
    reference = Ref(reference_tac, frame_edges)
    reference.interp_1()
    sqrt_weights = np.sqrt(scan["weights"])
    bases = basis.make_basis(reference.inputf1, frame_edges, [1e-4, 1e-2], 64, w=sqrt_weights)

    def fit_mrtm2(tac: np.ndarray) -> float:
        fit = reference_models.fit_mrtm2_2003_to_tac(
            frame_minutes, tac, reference_tac, 0.0, k2_prime
        )[0]
        return reference_models.calc_bp_from_mrtm2_2003_fit(fit)

    def fit_srtm(tac: np.ndarray) -> float:
        return models.srtmb_basis(tac, bases)["bp"]

    return {"PETPAL, MRTM2": fit_mrtm2, "NiftyPAD, SRTM": fit_srtm}


def time_estimator(estimator: Estimator, tacs: np.ndarray) -> TimedEstimates:
    """Apply `estimator` to `tacs`, of shape (row_count, frame_count), until the timeout."""
    estimator(tacs[0])  # excludes any compilation from the timing
    values = []
    start_time = time.process_time()
    for tac in tacs:
        try:
            values.append(float(estimator(tac)))
        except RuntimeError:  # the optimiser did not converge
            values.append(np.nan)
        if time.process_time() - start_time > _TIMEOUT_SECONDS:
            break
    return TimedEstimates((time.process_time() - start_time) / len(values), values)


def main() -> None:
    """Time every estimator that applies to the scan named on the command line."""
    scan = dict(np.load(sys.argv[1]))
    make_estimators = make_plasma_estimators if "plasma" in scan else make_reference_estimators
    results = {
        name: time_estimator(estimator, scan["tacs"])
        for name, estimator in make_estimators(scan).items()
    }
    print(json.dumps(results))


if __name__ == "__main__":
    main()
