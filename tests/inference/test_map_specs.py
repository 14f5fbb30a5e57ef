"""The declarations of the output maps, against a fit and against the documentation."""

import numpy as np
import pytest

from petfit.diagnostics import WarningCode
from petfit.inference.map_specs import list_map_specs
from scripts import outputs_page
from tests import studies

OPTIONAL_OUTPUTS = {"point_estimates": True, "rate_constants": True, "compare_errors": True}


@pytest.mark.parametrize("config", ["default", "irreversible"])
def test_fit_fills_every_declared_map(config):
    tac, _ = studies.solve_ode(0.3, 0.15, (0.06, 0.04), vb=0.05)
    tacs = studies.add_noise(tac, 0.1, 2)
    result = studies.fit_with_blood(
        tacs, config=config, null_order="blood", delay="voxel", **OPTIONAL_OUTPUTS
    )
    specs = list_map_specs(result.settings)
    assert list(result.maps) == [spec.name for spec in specs]
    assert len({spec.bids_name.replace("-", "") for spec in specs}) == len(specs)
    for spec in specs:
        values = result.maps[spec.name]
        assert values.dtype == spec.dtype, spec.name
        assert values.ndim == (2 if spec.is_by_order else 1), spec.name
        assert np.isfinite(values).any(), spec.name


def test_outputs_page_lists_every_map_and_warning_code():
    page = outputs_page.PAGE_PATH.read_text("utf-8")
    assert outputs_page.regenerate_tables(page) == page, "Run python -m scripts.outputs_page."
    assert "| `vd_lower` |" in page
    assert "| `mcmc_rhat` (4D) |" in page
    assert [code for code in WarningCode if f"| `{code}` |" not in page] == []
