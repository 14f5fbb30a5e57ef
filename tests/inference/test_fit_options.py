"""The options that constrain the model or add tables: fixed vB, named models, t* and stability."""

import numpy as np
import pytest

from petfit import InputError
from petfit.diagnostics import WarningCode
from tests import references, studies
from tests.commands import parse_tsv

pytestmark = pytest.mark.builds_figures

VB = 0.07
TAC, VD = studies.solve_ode(0.2, 0.1, (0.05, 0.04), vb=VB)


def test_fixed_vb_is_subtracted_from_regional_tac():
    result = studies.fit_with_blood(TAC, fixed_vb=VB, delay=0, point_estimates=True)
    assert result.vb == pytest.approx(VB)
    assert result.vd == pytest.approx(VD, rel=0.002)
    assert result.vd_nls_by_order[1] == pytest.approx(VD, rel=0.002)
    wrong_vb_result = studies.fit_with_blood(TAC, fixed_vb=0.03, delay=0)
    assert wrong_vb_result.log_evidence.max() < result.log_evidence.max() - 3


def test_fixed_vb_is_subtracted_from_voxels():
    result = studies.fit_with_blood(studies.add_noise(TAC, 0.1, 700), fixed_vb=VB)
    assert np.median(result.vd) == pytest.approx(VD, rel=0.02)
    assert np.ptp(result.vb) == 0


@pytest.mark.parametrize("name, order", [("1tcm", 1), ("2tcm", 2)])
def test_named_model_allows_only_its_order(name, order):
    result = studies.fit_with_blood(studies.add_noise(TAC, 0.03, 1)[0], named_model=name)
    assert result.model_order == order
    assert result.model_probability == 1
    assert result.vd == pytest.approx(result.vd_by_order[order - 1], rel=0.002)


def test_srtm_gives_one_tissue_to_target_and_reference():
    reference, tacs = references.make_target_tacs(references.TWO_TISSUES)
    result = references.fit_with_reference(np.array(tacs), reference, named_model="srtm")
    assert np.all(result.model_order == 1)
    assert result.learned["reference"]["two_tissues"] == 0


def test_srtm_rejects_blood_input():
    with pytest.raises(InputError, match="srtm is for a reference"):
        studies.fit_with_blood(TAC, named_model="srtm")


def test_graphical_start_is_declared_or_estimated_and_recorded():
    options = {"point_estimates": True, "graphical_vb": VB}
    auto, linear, declared = (
        studies.fit_with_blood(TAC, graphical_start=start, **options)
        for start in ("auto", "linear", 3600)
    )
    assert auto.learned["graphical_start"] == studies.FRAME_END[-1] / 3
    assert linear.learned["graphical_start"] in studies.FRAME_START[12:-4]
    assert declared.learned["graphical_start"] == 3600
    assert linear.vd_logan < declared.vd_logan
    assert declared.vd_logan == pytest.approx(VD, rel=0.01)


def test_shared_k1_k2_couples_regions_except_one_that_contradicts_it():
    solutions = [
        studies.solve_ode(k1, k1 / 2, (k3, 0.03), vb=0.05)
        for k1 in (0.1, 0.15, 0.2)
        for k3 in (0.03, 0.06)
    ]
    noise_levels = [0.01] * 5 + [0.08]
    tacs = [
        studies.add_noise(tac, noise_levels[index], 1, seed=index)[0]
        for index, (tac, _) in enumerate(solutions)
    ]
    outlier_tac, _ = studies.solve_ode(0.3, 0.6, (0.1, 0.03), vb=0.05)
    tacs.append(studies.add_noise(outlier_tac, 0.003, 1)[0])

    result = studies.fit_with_blood(tacs, shared_k1_k2=True)
    assert result.k1_k2[0] == pytest.approx(2, rel=0.1)
    assert WarningCode.COUPLING_FAILS in result.warning_codes
    true_vd = [vd for _, vd in solutions]
    is_covered = (result.vd_coupled_lower[:6] < true_vd) & (true_vd < result.vd_coupled_upper[:6])
    assert is_covered.sum() >= 5
    assert np.isnan(result.vd_coupled).tolist() == [False] * 6 + [True]


def test_stability_table_matches_fit_of_shorter_scan(cli, tmp_path):
    tac_columns = {"start": studies.FRAME_START, "end": studies.FRAME_END}
    tac_columns |= zip("ab", studies.add_noise(TAC, 0.02, 2), strict=True)
    (tmp_path / "tacs.csv").write_text(studies.format_table(tac_columns))
    blood_columns = {
        "time": studies.BLOOD_TIME,
        "plasma": studies.PLASMA,
        "blood": studies.WHOLE_BLOOD,
    }
    (tmp_path / "blood.csv").write_text(studies.format_table(blood_columns))
    command = ["curves", tmp_path / "tacs.csv", "--input", tmp_path / "blood.csv"]
    output_directory = tmp_path / "output"

    cli(*command, "--stability", "-o", output_directory)
    table = parse_tsv((output_directory / "stability.tsv").read_text())
    rows = [row for row in table if row["curve"] == "a"]
    assert len(rows) == 7
    assert float(rows[0]["change"]) == 0
    assert "Shorter scans" in (output_directory / "report.html").read_text()

    actual = rows[3]
    expected = parse_tsv(cli(*command, "--end-time", 60 * float(actual["minutes"])).stdout)[0]
    tolerance = 0.4 * float(expected["vd_sd"])
    assert float(actual["vd"]) == pytest.approx(float(expected["vd"]), abs=tolerance)


def test_stability_table_at_full_length_matches_regional_results():
    tacs = studies.add_noise(TAC, 0.1, 300)
    result = studies.fit_with_blood(tacs, labels=np.arange(300) % 3, fixed_vb=VB, stability=True)
    full_length_rows = result.to_frame("stability")[:2]
    for name in ("vd", "vd_lower"):
        np.testing.assert_allclose(full_length_rows[name], result.regions[name], rtol=0.015)


def test_to_frame_tabulates_regions_and_maps():
    result = studies.fit_with_blood(
        studies.add_noise(TAC, 0.05, 4),
        labels=[1, 1, 2, 0],
        mask=[1, 1, 1, 0],
        label_names={2: "pons"},
        config="fixed",
        delay=0,
    )
    assert result.to_frame()["region"].tolist() == ["1", "pons"]
    voxel_table = result.to_frame("maps")
    assert voxel_table["i"].tolist() == [0, 1, 2]
    assert voxel_table["vd_by_order_2"][2] == result.vd_by_order[2, 1]
