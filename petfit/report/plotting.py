"""The colours, layout, labels and encoding that all the figures share."""

import base64
import io
import warnings
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from petfit.data.frames import Frames
from petfit.models.kinetics.base import Quantity
from petfit.numerics.arrays import Array
from petfit.report.html import format_unit

# Okabe and Ito's palette, which colour-blind readers can distinguish.
ORDER_COLOURS = ("#999999", "#56B4E9", "#E69F00", "#CC79A7")  # from order 0
TISSUE_COLOUR = "#0072B2"
PLASMA_COLOUR = "#E69F00"
WHOLE_BLOOD_COLOUR = "#D55E00"
REFERENCE_COLOUR = "#009E73"
DATA_COLOUR = "#333333"
SECONDARY_COLOUR = "#555555"
ZERO_LINE_COLOUR = "#bbbbbb"
BAND_COLOUR = "#eeeeee"
FIGURE_WIDTH_INCHES = 11.0
MAX_LABELLED_REGIONS = 10  # matplotlib's colour cycle has this many

_DEFAULT_LAYOUT = {"left": 0.085, "right": 0.985, "wspace": 0.27}
_BOTTOM_MARGIN_INCHES = 0.52
_TOP_MARGIN_INCHES = 0.5
_DOTS_PER_INCH = 110
_MAX_LEGEND_LABEL_LENGTH = 20

# Characters that the font lacks are drawn as boxes, but the page also has each name as text.
warnings.filterwarnings("ignore", "Glyph .* missing from", UserWarning, r"petfit\.")


def make_panels(
    row_count: int, column_count: int, row_height: float, **layout: float | Sequence[float]
) -> tuple[Figure, list[Axes]]:
    """Return a figure with a grid of axes, and the axes in row-major order.

    `row_height` is in inches, and `layout` overrides the keywords of matplotlib's GridSpec.
    """
    height = row_count * row_height
    figure = Figure(figsize=(FIGURE_WIDTH_INCHES, height))
    # Fixed margins draw twice as fast as a layout engine's.
    vertical_layout = {
        "bottom": _BOTTOM_MARGIN_INCHES / height,
        "top": 1 - _TOP_MARGIN_INCHES / height,
        "hspace": 1.1 / (row_height - 1),
    }
    gridspec_keywords = {**_DEFAULT_LAYOUT, **vertical_layout, **layout}
    grid = figure.subplots(row_count, column_count, squeeze=False, gridspec_kw=gridspec_keywords)
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
        axes.locator_params(nbins=5)
    return figure, list(grid.flat)


def set_title(axes: Axes, text: str) -> None:
    """Set a left-aligned title, in which the dollar signs of a user's label stay literal."""
    axes.set_title(text, loc="left", fontsize=10, parse_math=False, y=1.0)


def get_frame_minutes(frames: Frames) -> Array:
    """Return each frame's time in minutes."""
    return frames.time / 60


def format_symbol(quantity: Quantity) -> str:
    """Return the quantity's symbol, with its subscript in matplotlib's mathtext."""
    base, _, subscript = quantity.symbol.partition("_")
    return f"{base}$_{{{subscript}}}$"


def format_axis_label(quantity: Quantity) -> str:
    """Return the quantity's symbol, followed by its unit if it has one."""
    symbol = format_symbol(quantity)
    unit = format_unit(quantity.unit)
    return f"{symbol}, {unit}" if unit else symbol


def format_tissue_count(order: int) -> str:
    """Return a model order as text, such as "2 tissues"."""
    return "1 tissue" if order == 1 else f"{order} tissues"


def escape_legend_label(name: str) -> str:
    """Shorten and escape a user's label, so that a legend shows it literally."""
    # A legend omits a label that starts with an underscore, which the space prevents.
    return " " + name[:_MAX_LEGEND_LABEL_LENGTH].replace("$", r"\$")


def encode_figure(figure: Figure, file_format: str) -> bytes:
    """Return the figure as the bytes of a file in `file_format`, such as "png" or "svg"."""
    stream = io.BytesIO()
    metadata = {"Date": None} if file_format == "svg" else None  # keeps the file reproducible
    figure.savefig(stream, format=file_format, dpi=_DOTS_PER_INCH, metadata=metadata)
    return stream.getvalue()


def make_data_url(png: bytes) -> str:
    """Return a data URL that embeds the PNG image in a page."""
    return "data:image/png;base64," + base64.b64encode(png).decode()
