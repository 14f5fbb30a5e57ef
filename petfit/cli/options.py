"""Options that several commands share."""

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from petfit.cli.process import BlockingWarningsError, configure_logging

if TYPE_CHECKING:
    from petfit.config.request import Request
    from petfit.execution.options import ExecutionOptions
    from petfit.storage.run_record import ScanRecord

type _Command = Callable[..., None]
type _Decorator = Callable[[_Command], _Command]


class _TablePath(click.Path):
    """A file, or - for standard input."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        """Convert `value` as click.Path does, but reject "-" if standard input is closed."""
        if str(value) == "-" and sys.stdin is None:
            self.fail("- means standard input, which is closed. Name a file.", param, ctx)
        return super().convert(value, param, ctx)


FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
TABLE = _TablePath(exists=True, dir_okay=False, allow_dash=True, path_type=Path)
NEW_FILE = click.Path(dir_okay=False, path_type=Path)
FIGURE_SUFFIXES = (".png", ".svg", ".pdf")
DIRECTORY = click.Path(file_okay=False, path_type=Path)


def _make_choice(names: list[str]) -> click.Choice[str]:
    """Return a case-insensitive click.Choice of `names`."""
    return click.Choice(names, case_sensitive=False)


def _make_keyword_or_number_parser(*keywords: str) -> Callable[[str], str | float]:
    """Return a parser that gives one of `keywords` or a float, or else raises BadParameter."""

    def convert(text: str) -> str | float:
        try:
            return text.lower() if text.lower() in keywords else float(text)
        except ValueError:
            raise click.BadParameter(
                f"{text!r} is not {', '.join(keywords)} or a number."
            ) from None

    return convert


def _parse_frame_numbers(text: str) -> tuple[int, ...]:
    """Return the sorted numbers in a list such as 3,7-9."""
    numbers: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"([1-9]\d{0,3})(?:-(\d{1,4}))?", part.strip())
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span:
            raise click.BadParameter(f"{text!r} is not a list such as 3,7-9. Frames count from 1.")
        numbers.update(span)
    return tuple(sorted(numbers))


overwrite = click.option(
    "--overwrite",
    is_flag=True,
    help="Replace files that petfit would otherwise keep, such as stale or edited results.",
)
quiet = click.option("--quiet", "-q", is_flag=True, help="Print only warnings and errors.")
workers = click.option(
    "-j",
    "--jobs",
    "workers",
    type=click.IntRange(min=1),
    help="Worker threads.  [default: the cores that this job may use]",
)
scheduler = click.option(
    "--scheduler", metavar="ADDRESS", help="Fit on a Dask cluster, such as tcp://head:8786."
)
device = click.option(
    "--device", type=_make_choice(["cpu", "cuda"]), help="cuda is an NVIDIA GPU.  [default: cpu]"
)
spatial = click.option(
    "--spatial", is_flag=True, default=None, help="Let neighbouring voxels inform each other."
)
merge_sides = click.option(
    "--merge-sides", is_flag=True, help="Merge the left and right of each region of --labels."
)
regions = click.option(
    "--regions",
    multiple=True,
    metavar="NAMES",
    help="Compare only these regions, separated by commas.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the run's record as JSON.")
strict = click.option(
    "--strict", is_flag=True, help="Exit 3, after writing, if the result is unreliable."
)
_IMAGE_OPTIONS = [
    click.option(
        "--mask", type=FILE, help="Voxels to fit: those not 0.  [default: made from the scan]"
    ),
    click.option(
        "--mask-threshold",
        type=float,
        help="For a probability map: keep values above this.",
    ),
    click.option("--labels", type=FILE, help="A label image, for a table of regions."),
    click.option(
        "--label-names",
        type=FILE,
        help="A table of index and name.  [default: the .tsv beside the label image]",
    ),
    merge_sides,
    click.option(
        "--merge-table",
        type=FILE,
        help="Merge regions, by a table with the columns region and merged.",
    ),
    click.option(
        "--input-mask",
        type=FILE,
        help="A pool of blood in the image, such as the aorta, as the input.",
    ),
    spatial,
]
_INPUT_FILE_OPTIONS = [
    click.option(
        "--input",
        "blood",
        type=TABLE,
        multiple=True,
        help="Blood table; may be repeated.  [default: the scan's BIDS blood files]",
    ),
    click.option(
        "--reference",
        metavar="FILE|REGIONS",
        help="A reference tissue, for BP_ND: a mask, a table with one curve, or regions of "
        "--labels or columns of the table, separated by commas.",
    ),
    click.option(
        "--frames", type=TABLE, help="Frame times: a table, a BIDS sidecar or a SIF file."
    ),
]
_INPUT_OPTIONS = [
    click.option("--tissue-unit", metavar="UNIT", help="Such as Bq/mL, if the files state none."),
    click.option("--blood-unit", metavar="UNIT", help="Such as kBq/mL, if the files state none."),
    click.option(
        "--frame-time-unit", metavar="UNIT", help="s, min, h or ms, if the files state none."
    ),
    click.option(
        "--blood-time-unit", metavar="UNIT", help="s, min, h or ms, if the files state none."
    ),
    click.option("--scan", "scan_name", metavar="NAME", help="In tables that hold several scans."),
    click.option("--isotope", help="Such as C11 or 18F, if no sidecar states it."),
    click.option(
        "--not-decay-corrected",
        type=_make_choice(["tissue", "blood", "both"]),
        help="Correct these data for decay.",
    ),
    click.option(
        "--exclude-frames",
        type=_parse_frame_numbers,
        metavar="LIST",
        help="Frames to leave out, such as 3,7-9, counting from 1.",
    ),
    click.option(
        "--end-time",
        type=float,
        metavar="SECONDS",
        help="Leave out frames that end later.",
    ),
    click.option("--no-metabolites", is_flag=True, help="Total plasma needs no parent fraction."),
    click.option(
        "--extend-blood", is_flag=True, help="Extrapolate the blood wherever it was not sampled."
    ),
    click.option("--unusual-k1", is_flag=True, help="Accept a K1 that suggests a wrong unit."),
    click.option(
        "--dispersion",
        type=float,
        metavar="SECONDS",
        help="Correct autosampler data for this time constant.",
    ),
]
_SETTING_OPTIONS = [
    click.option(
        "--config",
        default="default",
        metavar="NAME|FILE",
        help="default, irreversible, fixed, paper-vague, paper-informative, or a TOML file. "
        "Options override it.",
    ),
    click.option(
        "--errors", type=_make_choice(["robust", "t", "normal"]), help="Error distribution."
    ),
    click.option(
        "--delay",
        type=_make_keyword_or_number_parser("auto", "voxel", "region"),
        metavar="auto|voxel|region|SECONDS",
        help="One estimate for the scan, or one for each voxel or region. Seconds are positive "
        "when the tracer reaches the tissue later than the blood samples show.",
    ),
    click.option(
        "--prior",
        multiple=True,
        metavar="learned|standard|FILE",
        help="FILE is another run's prior.json. Repeat it to merge several into one.",
    ),
    click.option(
        "--slowest-rate",
        type=_make_keyword_or_number_parser("auto"),
        metavar="auto|PER_MINUTE",
        help="The slowest washout that the prior allows.",
    ),
    click.option(
        "--sampler",
        type=_make_choice(["smc", "smc-prior", "mcmc"]),
        help="SMC from an adapted proposal; SMC from the prior; or Metropolis chains.  "
        "[default: smc]",
    ),
    click.option(
        "--null-order",
        type=_make_choice(["off", "blood", "nothing"]),
        help="Add an order 0 with no tissue.",
    ),
    click.option(
        "--compare-errors",
        is_flag=True,
        default=None,
        help="Map the log Bayes factor of t over normal errors.",
    ),
    click.option(
        "--point-estimates",
        is_flag=True,
        default=None,
        help="Add least squares, AIC, BIC, spectral analysis, Logan and MA1. With a reference "
        "alone: SRTM, SRTM2, MRTM2 and Logan.",
    ),
    click.option(
        "--rate-constants", is_flag=True, default=None, help="Add K1 and k2 to k6 for each order."
    ),
    click.option(
        "--model",
        "named_model",
        type=_make_choice(["1tcm", "2tcm", "3tcm", "srtm"]),
        help="One model in place of the average.",
    ),
    click.option(
        "--vb",
        "fixed_vb",
        type=click.FloatRange(0, 0.5),
        metavar="FRACTION",
        help="Fix the blood volume, such as at 0.05.",
    ),
    click.option(
        "--t-star",
        "graphical_start",
        type=_make_keyword_or_number_parser("auto", "linear"),
        metavar="auto|linear|SECONDS",
        help="When the graphical methods start: at a third of the scan, or where the plot "
        "becomes linear.",
    ),
    click.option(
        "--shared-k1-k2",
        is_flag=True,
        default=None,
        help="Add V_D for regions that share K1/k2, with two tissues.",
    ),
    click.option(
        "--stability",
        is_flag=True,
        default=None,
        help="Also fit each region on shorter and shorter scans.",
    ),
    click.option(
        "--k2-prime",
        type=_make_keyword_or_number_parser("auto"),
        metavar="auto|PER_MINUTE",
        help="Give the reference one tissue with this washout rate.  [default: learned]",
    ),
    click.option(
        "--suvr",
        type=(float, float),
        metavar="START END",
        help="Add the ratio to the reference between these seconds.",
    ),
    click.option(
        "--free-fraction",
        type=float,
        metavar="F",
        help="Add V_D over this free fraction, from 0 to 1.  [default: the blood's sidecar]",
    ),
    click.option(
        "--glucose", type=float, metavar="MMOL_PER_L", help="Add CMRglc, with --lumped-constant."
    ),
    click.option("--lumped-constant", type=float, metavar="LC", help="For CMRglc."),
    click.option(
        "--effort",
        type=float,
        help="0.25 to 50. Four times the effort halves the Monte Carlo error.  [default: 1]",
    ),
    click.option("--seed", type=int, help="Random seed.  [default: 0]"),
]


def combine_options(*decorators: _Decorator) -> _Decorator:
    """Return one decorator that adds these click options to a command, in this order."""

    def decorate(command: _Command) -> _Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


image_options = combine_options(*_IMAGE_OPTIONS)
study_options = combine_options(
    *_INPUT_OPTIONS, *_SETTING_OPTIONS, device, workers, overwrite, quiet, as_json, strict
)
fitting_options = combine_options(*_INPUT_FILE_OPTIONS, study_options)


def validate_new_file(path: Path, option: str, overwrite: bool, suffixes: tuple[str, ...]) -> None:
    """Raise a usage error unless `path`, the value of `option`, can be written.

    It must end in one of `suffixes`, lie in a directory that exists, and be new unless `overwrite`.
    """
    if path.suffix.lower() not in suffixes or not path.absolute().parent.is_dir():
        raise click.UsageError(
            f"{option} needs a {' or '.join(suffixes)} file in a directory that exists."
        )
    if path.exists() and not overwrite:
        raise click.UsageError(f"{path} exists. Give --overwrite to replace it.")


def parse_fitting_options(
    quiet: bool, workers: int | None, overwrite: bool, scheduler: str | None = None, **keywords: Any
) -> tuple[Request, ExecutionOptions]:
    """Configure logging, and return the validated request and how it is to be executed.

    The arguments are the values of `fitting_options` and `image_options`, except `as_json` and
    `strict`.
    """
    from petfit.execution.options import ExecutionOptions
    from petfit.inference.device import validate_execution
    from petfit.io.settings import make_request

    configure_logging(quiet)
    request = make_request(**keywords)
    execution_options = ExecutionOptions(workers, overwrite, not quiet, scheduler)
    if keywords.get("graphical_start") is not None and not request.settings.point_estimates:
        raise click.UsageError("--t-star is for the graphical methods. Add --point-estimates.")
    validate_execution(execution_options, request.settings)
    return request, execution_options


def require_stdout() -> None:
    """Raise a usage error if standard output is closed, before a result for it is computed."""
    if sys.stdout is None:
        raise click.UsageError("Standard output is closed, so the result would be lost.")


def exit_on_blocking_warnings(record: ScanRecord) -> None:
    """End the command with exit code 3 if `record` has a warning that `--strict` rejects."""
    if record.blocking_warnings:
        raise BlockingWarningsError.from_diagnostics(record.blocking_warnings)


def print_json(record: ScanRecord, **extra_fields: object) -> None:
    """Print `record` as one JSON object on standard output, with `extra_fields` added."""
    from petfit.storage.manifest import convert_to_json_types, format_json

    click.echo(format_json(convert_to_json_types(record) | extra_fields))
