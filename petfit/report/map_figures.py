"""Slices through a volume's maps: a three-plane figure, and stacks of images to page through."""

import io
import math
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm, Colormap, ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.gridspec import SubplotSpec
from matplotlib.image import AxesImage, imsave
from nibabel import orientations

from petfit.domains.volume import VolumeDomain
from petfit.io.tissue.formats import has_known_orientation
from petfit.models.kinetics.base import KineticModel
from petfit.numerics.arrays import Array, Maps, select_evenly_spaced, unmask_values
from petfit.report import plotting


class _Plane(NamedTuple):
    """An anatomical plane."""

    name: str
    axis: int  # the RAS axis that is normal to it
    side_labels: str  # the directions to the left and right of its image
    central_quantile: float  # the fraction of the mask's voxels that lie before its central slice


_PLANES = (
    _Plane(name="Axial", axis=2, side_labels="LR", central_quantile=0.5),
    _Plane(name="Coronal", axis=1, side_labels="LR", central_quantile=0.5),
    # The midline of a brain is the longitudinal fissure, so this slice lies to one side of it.
    _Plane(name="Sagittal", axis=0, side_labels="PA", central_quantile=0.7),
)
_UNKNOWN_SIDE_LABELS = "??"
_OUTCOME_COLORMAP = "inferno"
_FLAG_COLOUR = "#ff2020"
_ROW_HEIGHT_INCHES = 2.5
# More slices in each plane, or more pixels along a side, would make the page too large.
_MAX_STACK_SLICES = 24
_MAX_STACK_PIXELS = 160


class SliceStack(NamedTuple):
    """Evenly spaced slices of a map in one anatomical plane."""

    name: str
    side_labels: str  # two letters, for the left and right of each image
    aspect_ratio: float  # width over height
    images: list[str]  # data URLs


class RasGrid(NamedTuple):
    """A mask's bounding box, with axes towards the right, anterior and superior."""

    row_indices: Array  # each voxel's row in the maps, or -1 outside the mask
    voxel_size: Array  # along each axis, in the affine's unit


class _Slice(NamedTuple):
    """One slice through the mask."""

    side_labels: str
    row_indices: Array  # as in RasGrid; the first axis runs upwards and the second to the right
    size: tuple[float, float]  # width and height, in the affine's unit


class _Layer(NamedTuple):
    """One map, and how it is coloured."""

    label: str
    values: Array
    colormap: Colormap
    norm: Normalize
    is_clipped: bool = False  # some values lie above the colour range
    flags: Array | None = None  # if flagged voxels are marked on it


def reorient_to_ras(mask: Array, affine: Array) -> RasGrid:
    """Reorient a 3D boolean `mask` by its 4 x 4 `affine`, and crop it to its bounding box."""
    orientation = orientations.io_orientation(affine)
    row_numbers = unmask_values(np.arange(1, mask.sum() + 1, dtype=np.int32), mask)
    row_numbers = orientations.apply_orientation(row_numbers, orientation)
    bounding_box = []
    for axis in range(3):
        occupied_indices = np.flatnonzero(row_numbers.any(axis=_get_other_axes(axis)))
        bounding_box.append(slice(occupied_indices[0], occupied_indices[-1] + 1))
    voxel_size = np.linalg.norm(affine[:3, :3], axis=0)[np.argsort(orientation[:, 0])]
    return RasGrid(row_numbers[tuple(bounding_box)] - 1, voxel_size)


def _get_other_axes(axis: int) -> tuple[int, ...]:
    return tuple(other for other in range(3) if other != axis)


def compute_colour_range(values: Array, upper_quantile: float = 0.998) -> Normalize:
    """Return a linear colour scale that ends at the `upper_quantile` of the finite `values`.

    It starts at 0, or at their 2% quantile if that is negative. Without finite values it is 0 to 1.
    """
    finite_values = values[np.isfinite(values)]
    if not finite_values.size:
        return Normalize(0, 1)
    low, high = np.quantile(finite_values, [0.02, upper_quantile])
    return Normalize(min(low, 0), high)


def render_slice_stacks(values: Array, domain: VolumeDomain) -> list[SliceStack]:
    """Render `values`, one for each of the domain's rows, as a stack of images in each plane.

    A mask that is one voxel thick has no stacks.
    """
    grid = reorient_to_ras(domain.mask, domain.affine)
    shape = grid.row_indices.shape
    if min(shape) < 2:
        return []
    norm = compute_colour_range(values)
    stride = math.ceil(max(shape) / _MAX_STACK_PIXELS)
    is_oriented = has_known_orientation(domain.image)
    stacks = []
    for plane in _PLANES:
        images = []
        for index in select_evenly_spaced(np.arange(shape[plane.axis]), _MAX_STACK_SLICES):
            row_indices = grid.row_indices.take(index, plane.axis).T[::stride, ::stride]
            images.append(
                _render_image(np.where(row_indices < 0, np.nan, values[row_indices]), norm)
            )
        width, height = np.delete(shape * grid.voxel_size, plane.axis)
        stack = SliceStack(
            name=plane.name,
            side_labels=plane.side_labels if is_oriented else _UNKNOWN_SIDE_LABELS,
            aspect_ratio=width / height,
            images=images,
        )
        stacks.append(stack)
    return stacks


def _render_image(pixels: Array, norm: Normalize) -> str:
    """Return the data URL of a PNG image of `pixels`, which is transparent where they are NaN."""
    stream = io.BytesIO()
    imsave(stream, pixels, norm.vmin, norm.vmax, _OUTCOME_COLORMAP, format="png", origin="lower")
    return plotting.make_data_url(stream.getvalue())


def plot_maps(maps: Maps, model: KineticModel, domain: VolumeDomain) -> Figure:
    """Plot central slices of the outcome, its SD, the most probable order and its probability."""
    slices = _select_central_slices(domain.mask, domain.affine)
    if not has_known_orientation(domain.image):
        slices = [view._replace(side_labels=_UNKNOWN_SIDE_LABELS) for view in slices]
    layers = _make_layers(maps, model)
    column_count = 2 if len(slices) == 1 else 1
    height = _ROW_HEIGHT_INCHES * len(layers) * (0.75 if column_count > 1 else 1)
    figure = Figure(figsize=(plotting.FIGURE_WIDTH_INCHES, height), facecolor="black")
    margins = {"left": 0.03, "bottom": 0.01, "right": 0.95, "top": 0.965}
    cells = figure.add_gridspec(
        len(layers) // column_count, column_count, wspace=0.18, hspace=0.2, **margins
    )
    for index, layer in enumerate(layers):
        _draw_layer(figure, cells[index], layer, slices, colourbar_fraction=0.025 * column_count)
    return figure


def _select_central_slices(mask: Array, affine: Array) -> list[_Slice]:
    """Return a central slice in each plane, or only one if the mask is one voxel thick."""
    grid = reorient_to_ras(mask, affine)
    slices = []
    for plane in _PLANES:
        other_axes = _get_other_axes(plane.axis)
        voxel_counts = np.count_nonzero(grid.row_indices >= 0, axis=other_axes)
        index = np.searchsorted(
            np.cumsum(voxel_counts), plane.central_quantile * voxel_counts.sum()
        )
        row_indices = grid.row_indices.take(index, plane.axis).T
        width, height = np.multiply(row_indices.shape[::-1], grid.voxel_size[list(other_axes)])
        slices.append(_Slice(plane.side_labels, row_indices, (width, height)))
    return [view for view in slices if min(view.row_indices.shape) > 1] or slices[:1]


def _make_layers(maps: Maps, model: KineticModel) -> list[_Layer]:
    """Return the layers of the outcome, its percentage SD, the best order and its probability."""
    outcome = model.outcome
    offset = model.outcome_offset
    values = maps[outcome.name]
    percent_sd = 100 * maps[f"{outcome.name}_sd"] / np.maximum(values - offset, 1e-9)
    symbol = plotting.format_symbol(outcome)
    sd_denominator = f"{-offset:g} + {symbol}" if offset else symbol
    min_order = 0 if "order_probabilities_0" in maps else 1
    max_order = maps["order_probabilities"].shape[1]
    order_colormap = ListedColormap(plotting.ORDER_COLOURS[min_order : max_order + 1])
    return [
        _Layer(
            label=plotting.format_axis_label(outcome),
            values=values,
            colormap=colormaps[_OUTCOME_COLORMAP],
            norm=compute_colour_range(values),
            is_clipped=True,
        ),
        _Layer(
            label=f"Posterior SD, % of {sd_denominator}",
            values=percent_sd,
            colormap=colormaps["viridis"],
            norm=compute_colour_range(percent_sd, upper_quantile=0.98),
            is_clipped=True,
            flags=maps["flags"],
        ),
        _Layer(
            label="Most probable number of tissues",
            values=np.where(np.isnan(values), np.nan, maps["model_order"]),
            colormap=order_colormap,
            norm=BoundaryNorm(np.arange(min_order, max_order + 2) - 0.5, order_colormap.N),
        ),
        _Layer(
            label="Probability of that number",
            values=maps["model_probability"],
            colormap=colormaps["cividis"],
            norm=Normalize(0.3, 1),
        ),
    ]


def _draw_layer(
    figure: Figure,
    cell: SubplotSpec,
    layer: _Layer,
    slices: list[_Slice],
    colourbar_fraction: float,
) -> None:
    """Draw the layer's slices side by side in `cell`, with a colour bar and a label."""
    widths = [view.size[0] for view in slices]
    widths.append(colourbar_fraction * sum(widths))
    grid = cell.subgridspec(1, len(widths), wspace=0.22, width_ratios=widths)
    *slice_axes, colourbar_axes = (figure.add_subplot(grid[index]) for index in range(len(widths)))
    for axes, view in zip(slice_axes, slices, strict=True):
        image = _draw_slice(axes, view, layer.values, layer.colormap, layer.norm)
        if layer.flags is not None:
            flags = np.ma.masked_equal(layer.flags, 0)
            _draw_slice(axes, view, flags, ListedColormap([_FLAG_COLOUR]), Normalize(0, 1))
        _label_sides(axes, view.side_labels)
    ticks = layer.norm.boundaries[:-1] + 0.5 if isinstance(layer.norm, BoundaryNorm) else None
    figure.colorbar(
        image, colourbar_axes, ticks=ticks, extend="max" if layer.is_clipped else "neither"
    )
    colourbar_axes.tick_params(colors="white", labelsize=10)
    colourbar_axes.minorticks_off()
    bounds = cell.get_position(figure)
    figure.text(bounds.x0 - 0.02, bounds.y1 + 0.008, layer.label, color="white", fontsize=12)


def _draw_slice(
    axes: Axes, view: _Slice, values: Array, colormap: Colormap, norm: Normalize
) -> AxesImage:
    """Draw the slice `view` of `values`, which has one element per voxel in the mask."""
    pixels = np.ma.masked_where(view.row_indices < 0, values[view.row_indices])
    width, height = view.size
    return axes.imshow(
        pixels,
        colormap,
        norm,
        origin="lower",
        extent=(0, width, 0, height),
        interpolation="nearest",
    )


def _label_sides(axes: Axes, side_labels: str) -> None:
    """Hide the axes' frame, and write the two letters of `side_labels` to their left and right."""
    axes.set_axis_off()
    for label, x, alignment in zip(side_labels, (-0.02, 1.02), ("right", "left"), strict=True):
        axes.text(x, 0.5, label, color="white", ha=alignment, va="center", transform=axes.transAxes)
