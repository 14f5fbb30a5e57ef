"""The simulated phantoms: their sizes, regions, noise and files."""

import numpy as np
import pytest
from scipy import stats

from petfit.domains.volume import read_volume
from petfit.simulation.count_phantom import REGIONS, make_count_phantom
from petfit.simulation.smooth_phantom import make_smooth_phantom
from tests.commands import make_run_arguments

CORTEX_LABEL = list(REGIONS).index("cortex") + 1


@pytest.mark.parametrize("voxel_count", [1, 77, 6000])
def test_smooth_phantom_has_requested_voxel_count(voxel_count):
    labels = make_smooth_phantom(voxel_count, 0.1, 0, 0).truth["regions"]
    assert np.count_nonzero(labels) == voxel_count


def test_smooth_phantom_has_documented_regions_and_correlated_noise():
    clean, noisy = (make_smooth_phantom(30_000, noise, 0, 3) for noise in (0.0, 0.15))
    assert set(np.unique(clean.truth["model_order"])) == {0, 1, 2, 3}
    assert np.sum(clean.truth["regions"] == 5) == 100

    mask = clean.truth["regions"] > 0
    frame_index = np.searchsorted(clean.frames.end, 2701)
    noise = (noisy.activity - clean.activity)[..., frame_index]
    relative_sd = noise[mask].std() / clean.activity[mask, frame_index].mean()
    assert relative_sd == pytest.approx(0.15, rel=0.1)
    pair_mask = mask[1:] & mask[:-1]
    assert np.corrcoef(noise[1:][pair_mask], noise[:-1][pair_mask])[0, 1] > 0.7


def test_count_phantom_has_skewed_noise_with_requested_sd():
    clean, noisy = (make_count_phantom(20_000, noise, 0, 3) for noise in (0.0, 0.3))
    cortex_mask = clean.truth["regions"] == CORTEX_LABEL
    frame_index = np.searchsorted(clean.frames.end, 2700)
    noise = (noisy.activity - clean.activity)[cortex_mask]
    relative_sd = noise[:, frame_index].std() / clean.activity[cortex_mask, frame_index].mean()
    assert relative_sd == pytest.approx(0.3, rel=0.1)
    assert noisy.activity.min() >= 0
    assert stats.skew(noise[:, -1]) > 0.5


def test_run_covers_true_vd_of_count_phantom_with_manual_samples(cli, tmp_path):
    cli("simulate", "-o", tmp_path, "--phantom", "counts", "--blood", "hand", "--voxels", 5000)
    assert len((tmp_path / "blood.csv").read_text().splitlines()) == 1 + 47
    cli(*make_run_arguments(tmp_path, tmp_path / "maps"), "-j", 1)
    cortex_mask = read_volume(tmp_path / "true_regions.nii.gz") == CORTEX_LABEL
    true_vd, lower, upper = (
        read_volume(tmp_path / f"{name}.nii.gz")[cortex_mask]
        for name in ("true_vd", "maps/vd_lower", "maps/vd_upper")
    )
    assert np.mean((lower < true_vd) & (true_vd < upper)) > 0.75
