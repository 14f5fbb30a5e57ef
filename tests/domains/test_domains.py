"""Conformance tests, which every SpatialDomain must pass."""

import inspect
from typing import NamedTuple

import nibabel
import numpy as np
import pytest

from petfit import InputError
from petfit.domains.base import ArrayDomain, SpatialDomain, TableDomain
from petfit.domains.volume import VolumeDomain, make_domain, read_volume

AFFINE = nibabel.affines.from_matvec(np.diag([2.0, 3, 4]), [-5, 6, 7])
VOXEL_SIZE = np.array([2.0, 3, 4])
FRAME_COUNT = 6


class Case(NamedTuple):
    """A domain, and what its interface is expected to report."""

    domain: SpatialDomain
    mask: np.ndarray  # true at the input's elements that are rows
    row_names: list[str] | None = None
    has_coordinates: bool = True
    has_neighbours: bool = False
    has_maps: bool = False


def make_mask(*shape):
    """Return a mask that is false at every third element, starting with the first."""
    return np.arange(np.prod(shape)).reshape(shape) % 3 > 0


def make_row_values(domain, *trailing_shape):
    """Return distinct non-zero values of shape (row_count, *trailing_shape)."""
    shape = (domain.row_count, *trailing_shape)
    return 1 + np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


IMAGE = nibabel.Nifti1Image(np.zeros((3, 4, 5, FRAME_COUNT), np.int16), AFFINE)
CASES = {
    "table": Case(
        TableDomain(["cortex", "pons"]),
        np.ones(2, bool),
        row_names=["cortex", "pons"],
        has_coordinates=False,
    ),
    "1D array": Case(make_domain(make_mask(5)), make_mask(5), row_names=["0", "1", "2"]),
    "2D array": Case(make_domain(make_mask(4, 5)), make_mask(4, 5), has_neighbours=True),
    "3D array": Case(
        make_domain(make_mask(3, 4, 5), VOXEL_SIZE), make_mask(3, 4, 5), has_neighbours=True
    ),
    "4D array": Case(make_domain(make_mask(2, 3, 2, 4)), make_mask(2, 3, 2, 4)),
    "image": Case(
        make_domain(make_mask(3, 4, 5), VOXEL_SIZE, IMAGE),
        make_mask(3, 4, 5),
        has_neighbours=True,
        has_maps=True,
    ),
}


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


def test_cases_cover_every_domain_class():
    domain_classes = [SpatialDomain]
    for domain_class in domain_classes:
        domain_classes.extend(domain_class.__subclasses__())
    concrete_classes = {cls for cls in domain_classes if not inspect.isabstract(cls)}
    assert {type(case.domain) for case in CASES.values()} == concrete_classes


@pytest.mark.parametrize(
    "axis_count, expected",
    [(0, ArrayDomain), (1, ArrayDomain), (2, VolumeDomain), (3, VolumeDomain), (4, ArrayDomain)],
)
def test_make_domain_selects_class_by_axis_count(axis_count, expected):
    assert type(make_domain(np.ones((2,) * axis_count, bool))) is expected


def test_domain_reports_size_and_capabilities(case):
    domain = case.domain
    assert domain.row_count == case.mask.sum()
    assert domain.element_count == (case.mask.size if case.has_coordinates else 0)
    assert domain.is_regional == (not case.has_coordinates)
    assert domain.has_neighbours == case.has_neighbours
    assert domain.has_maps == case.has_maps


@pytest.mark.parametrize("trailing_shape", [(), (3,)])
def test_unmask_restores_input_shape_with_zeros_outside_mask(case, trailing_shape):
    values = make_row_values(case.domain, *trailing_shape)
    actual = case.domain.unmask(values)
    assert actual.shape == case.mask.shape + trailing_shape
    assert actual.dtype == values.dtype
    np.testing.assert_array_equal(actual[case.mask], values)
    assert not actual[~case.mask].any()


def test_extract_tacs_returns_copy_that_inverts_unmask(case):
    expected = make_row_values(case.domain, FRAME_COUNT)
    activity = case.domain.unmask(expected)
    actual = case.domain.extract_tacs(activity).values
    np.testing.assert_array_equal(actual, expected)
    assert not np.shares_memory(actual, activity)


def test_rows_have_names_and_distinct_descriptions(case):
    domain = case.domain
    assert domain.row_names == case.row_names
    expected = case.row_names
    if case.has_coordinates:
        expected = ["voxel " + " ".join(map(str, voxel)) for voxel in np.argwhere(case.mask)]
    assert [domain.describe_row(row) for row in range(domain.row_count)] == expected


def test_find_row_returns_row_at_coordinates(case):
    voxels = [tuple(voxel) for voxel in np.argwhere(case.mask).tolist()]
    if case.has_coordinates:
        assert [case.domain.find_row(voxel) for voxel in voxels] == list(range(len(voxels)))
    else:
        with pytest.raises(InputError, match="--curve"):
            case.domain.find_row(voxels[0])


@pytest.mark.parametrize(
    "case", [name for name, case in CASES.items() if case.has_coordinates], indirect=True
)
def test_find_row_rejects_coordinates_outside_mask_or_grid(case):
    with pytest.raises(InputError, match="outside the mask"):
        case.domain.find_row((0,) * case.mask.ndim)
    for coordinates in (case.mask.shape, (-1,) * case.mask.ndim):
        with pytest.raises(InputError, match="outside the grid"):
            case.domain.find_row(coordinates)


def test_make_neighbours_pairs_adjacent_selected_rows(case):
    row_mask = np.arange(case.domain.row_count) != 1
    if not case.has_neighbours:
        with pytest.raises(TypeError, match="no neighbours"):
            case.domain.make_neighbours(row_mask, 1)
        return
    coordinates = np.argwhere(case.mask)[row_mask]
    distances = np.abs(coordinates[:, None] - coordinates).sum(axis=2)
    expected = np.argwhere(np.triu(distances == 1)).tolist()
    neighbours = case.domain.make_neighbours(row_mask, 1)
    actual = np.column_stack(neighbours.find_pairs(1, np.arange(len(coordinates)))).tolist()
    assert sorted(actual) == expected


@pytest.mark.parametrize("trailing_shape", [(), (3,)])
@pytest.mark.parametrize(
    "case", [name for name, case in CASES.items() if case.has_maps], indirect=True
)
def test_write_map_round_trips_values_and_geometry(case, tmp_path, trailing_shape):
    path = tmp_path / "map.nii.gz"
    values = make_row_values(case.domain, *trailing_shape) / 7  # not integers, as the scan's are
    case.domain.write_map(path, values)
    actual = read_volume(path)
    assert actual.dtype == values.dtype
    np.testing.assert_array_equal(actual, case.domain.unmask(values))
    np.testing.assert_array_equal(nibabel.load(path).affine, AFFINE)


@pytest.mark.parametrize(
    "case", [name for name, case in CASES.items() if not case.has_maps], indirect=True
)
def test_write_map_raises_for_domain_without_maps(case, tmp_path):
    with pytest.raises(TypeError, match="no map files"):
        case.domain.write_map(tmp_path / "map.nii.gz", make_row_values(case.domain))
    assert not any(tmp_path.iterdir())
