"""The detection of mistakes in a blood input: metabolites, decay, clocks and units."""

import re

import numpy as np
import pytest

from petfit import InputError
from petfit.diagnostics import WarningCode
from petfit.preprocessing.decay import get_decay_constant
from petfit.qc.flags import Flag
from petfit.qc.input_hypotheses import InputHypothesis
from tests import studies
from tests.studies import BLOOD_TIME, FRAME_END, FRAME_START, PLASMA, WHOLE_BLOOD

FRAME_TIME = (FRAME_START + FRAME_END) / 2
TISSUE_DECAY = np.exp(-get_decay_constant("C11") * FRAME_TIME)
BLOOD_DECAY = np.exp(-get_decay_constant("C11") * BLOOD_TIME)
# The checks precede the sampler and the pilot fits, which these options skip.
FAST_OPTIONS = {"config": "fixed", "effort": 0.25}


@pytest.fixture(scope="module", params=[(0.12, 0.1, (0.05, 0.03)), (0.4, 0.2, (0.1, 0.06))])
def tacs(request):
    tac, _ = studies.solve_ode(*request.param, vb=0.05)
    return studies.add_noise(tac, 0.01, 3)


@pytest.fixture(scope="module")
def valid_result(tacs):
    return studies.fit_with_blood(tacs)


def scale_blood(factor):
    return {"plasma": factor * PLASMA, "whole_blood": factor * WHOLE_BLOOD}


def get_input_diagnostic(result):
    return result.diagnostics[result.warning_codes.index(WarningCode.INPUT_MISREAD)]


def test_valid_input_has_no_warnings(valid_result):
    assert not valid_result.diagnostics


# For each mistake: the factor on the tissue, the blood arrays, and a phrase of the advice.
MISTAKES = {
    InputHypothesis.METABOLITES_UNCORRECTED: (
        1,
        {"plasma": PLASMA * (1 + BLOOD_TIME / 500)},
        "parent_fraction",
    ),
    InputHypothesis.TISSUE_DECAY_UNCORRECTED: (
        TISSUE_DECAY,
        {},
        "--not-decay-corrected tissue --isotope C11",
    ),
    InputHypothesis.TISSUE_DECAY_CORRECTED_TWICE: (1 / TISSUE_DECAY, {}, "tissue was corrected"),
    InputHypothesis.BLOOD_DECAY_CORRECTED_TWICE: (
        1,
        scale_blood(1 / BLOOD_DECAY),
        "blood was corrected",
    ),
}


@pytest.mark.parametrize("hypothesis", MISTAKES)
def test_input_mistake_is_identified_and_flags_every_tac(tacs, hypothesis):
    tissue_factor, blood, advice = MISTAKES[hypothesis]
    result = studies.fit_with_blood(tissue_factor * tacs, **blood, **FAST_OPTIONS)
    diagnostic = get_input_diagnostic(result)
    assert hypothesis in [alternative.hypothesis for alternative in diagnostic.alternatives]
    assert advice in diagnostic.describe()
    assert np.all(result.flags & Flag.POOR_FIT)


@pytest.mark.parametrize(
    "tissue_factor, blood, quantity, uncorrected_data",
    [
        (1, scale_blood(BLOOD_DECAY), "whole blood", "blood"),
        (1, {"plasma": BLOOD_DECAY * PLASMA, "whole_blood": None}, "plasma", "blood"),
        (TISSUE_DECAY, scale_blood(BLOOD_DECAY), "whole blood", "both"),
    ],
    ids=["blood", "plasma", "both"],
)
def test_uncorrected_blood_decay_is_identified_and_flags_every_tac(
    tacs, tissue_factor, blood, quantity, uncorrected_data
):
    result = studies.fit_with_blood(tissue_factor * tacs, **blood, **FAST_OPTIONS)
    diagnostic = get_input_diagnostic(result)
    assert diagnostic.quantity == quantity
    assert diagnostic.uncorrected_data == uncorrected_data
    assert f"--not-decay-corrected {uncorrected_data} --isotope C11" in diagnostic.describe()
    assert np.all(result.flags & Flag.POOR_FIT)


@pytest.mark.parametrize("offset", [-500, -300, 150, 300])
def test_clock_offset_is_rejected_with_delay_that_corrects_it(tacs, valid_result, offset):
    with pytest.raises(InputError, match=r"--delay -?\d+") as error:
        studies.fit_with_blood(tacs, blood_time=BLOOD_TIME + offset)
    advised_delay = float(re.search(r"--delay (-?\d+)", str(error.value))[1])
    assert advised_delay == pytest.approx(-offset, abs=3)
    result = studies.fit_with_blood(tacs, blood_time=BLOOD_TIME + offset, delay=advised_delay)
    np.testing.assert_allclose(result.vd, valid_result.vd, rtol=0.03)


@pytest.mark.parametrize(
    "factor, factor_text", [(1e3, "1,000"), (1e-3, "1,000"), (37, "37"), (1 / 27, "37")]
)
def test_unit_mismatch_is_rejected_despite_declared_units(tacs, factor, factor_text):
    units = {"tissue_unit": "kBq/mL", "blood_unit": "kBq/mL"}
    with pytest.raises(InputError, match=f"factor of {factor_text} apart"):
        studies.fit_with_blood(tacs, **scale_blood(factor), **units)


def test_unusual_k1_option_accepts_low_k1():
    tac, vd = studies.solve_ode(0.008, 0.04, vb=0.03)
    assert studies.fit_with_blood(tac, unusual_k1=True).vd == pytest.approx(vd, rel=0.01)


def test_tissue_tac_is_rejected_as_input(tacs):
    tissue_tac, _ = studies.solve_ode(0.3, 0.12, vb=0.04)
    with pytest.raises(InputError, match="looks like a tissue's curve"):
        studies.fit_with_blood(tacs, blood_time=FRAME_TIME, plasma=tissue_tac, whole_blood=None)
