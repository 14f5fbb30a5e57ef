"""Reference tissues and their targets, from the ODE solver."""

import petfit
from tests import studies

ONE_TISSUE, TWO_TISSUES = (0.3, 0.12), (0.2, 0.2, (0.02, 0.04))


def make_target_tacs(reference, dvrs=(0.8, 1.2, 2.0, 4.0), r1s=(0.5, 1.0, 0.9, 1.2), vb=0.0):
    """Return the reference's TAC, and TACs with these ratios of volume and of delivery to it."""
    k1, k2, *exchange = reference
    tacs = []
    for dvr, r1 in zip(dvrs, r1s, strict=True):
        if exchange:
            k3, k4 = exchange[0]
            constants = r1 * k1, r1 * k2, (dvr * (k3 + k4) - k4, k4)
        else:
            constants = r1 * k1, r1 * k2 / dvr
        tacs.append(studies.solve_ode(*constants, vb=vb)[0])
    return studies.solve_ode(*reference, vb=vb)[0], tacs


def fit_with_reference(activity, reference, frame_selection=slice(None), **options):
    """Call `petfit.fit` on the selected frames, with the TAC `reference` as the input."""
    times = {
        "frame_start": studies.FRAME_START[frame_selection],
        "frame_end": studies.FRAME_END[frame_selection],
    }
    return petfit.fit(
        activity[..., frame_selection], reference=reference[frame_selection], **times, **options
    )
