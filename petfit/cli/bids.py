"""`petfit bids`: fit and summarise a whole study."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from petfit.cli import options
from petfit.cli.process import BlockingWarningsError
from petfit.errors import Interface

if TYPE_CHECKING:
    from petfit.bids.derivative import ScanOutcome


@click.command()
@click.argument("bids_dir", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("out_dir", type=options.DIRECTORY)
@click.argument("level", type=click.Choice(["participant", "group", "prepare"]))
@click.argument("extra_labels", nargs=-1, metavar="")
@click.option(
    "--participant-label",
    "--participant_label",
    "participants",
    multiple=True,
    metavar="LABEL...",
    help="Fit only these participants, with or without sub-.",
)
@click.option(
    "--space",
    help="Fit PETPrep's images in this space.  [default: the one that most scans have, "
    "preferring their own and then T1w]",
)
@click.option("--raw-blood", is_flag=True, help="Ignore processed blood in derivatives.")
@click.option(
    "--processed-blood",
    metavar="NAME",
    help="The bloodstream analysis, or other derivative, to take blood from.  "
    "[default: Primary_Analysis]",
)
@click.option(
    "--reference",
    metavar="LABEL",
    help="Map BP_ND without blood, against PETPrep's reference mask or curve of this label, or a "
    "table's column.",
)
@click.option(
    "--with-blood",
    is_flag=True,
    help="With --reference: map V_D too, and take BP_ND from its ratio.",
)
@click.option(
    "--labels",
    "segmentation",
    metavar="NAME",
    help="Add regional results for each image, from PETPrep's segmentation of this name.",
)
@options.merge_sides
@click.option(
    "--retest",
    type=(str, str),
    metavar="FIRST SECOND",
    help="At the group level: compare these two sessions as test and retest.",
)
@click.option(
    "--occupancy",
    type=(str, str),
    metavar="BASELINE BLOCKED",
    help="At the group level: each participant's occupancy between these two sessions.",
)
@options.regions
@click.option("--separate-runs", is_flag=True, help="Never fit several runs as one scan.")
@click.option("--mask-threshold", type=float, help="For masks that hold probabilities.")
@options.spatial
@options.study_options
@options.scheduler
def bids(
    bids_dir: Path,
    out_dir: Path,
    level: str,
    extra_labels: tuple[str, ...],
    participants: tuple[str, ...],
    space: str | None,
    raw_blood: bool,
    processed_blood: str | None,
    separate_runs: bool,
    reference: str | None,
    with_blood: bool,
    segmentation: str | None,
    retest: tuple[str, str] | None,
    occupancy: tuple[str, str] | None,
    regions: tuple[str, ...],
    as_json: bool,
    strict: bool,
    **fitting_options: Any,
) -> None:
    """Fit a whole BIDS study. OUT_DIR is usually BIDS_DIR/derivatives/petfit-bayes.

    \b
    participant  checks every scan, and then fits each
    group        writes one table, and an index page that starts with scans that have QC issues
    prepare      only learns each tracer's prior, as the first participant job otherwise does
    """
    from petfit.bids.comparisons import SessionComparison
    from petfit.bids.derivative import Derivative
    from petfit.bids.discovery import DiscoveryOptions
    from petfit.bids.group import summarise_study
    from petfit.bids.participant import run_participant_level
    from petfit.input_models.selection import choose_reference_role, select_input_model
    from petfit.storage.manifest import format_json

    is_group_level = level == "group"
    if extra_labels and not participants:
        raise click.UsageError(f"Got unexpected extra argument ({extra_labels[0]}).")
    if raw_blood and processed_blood:
        raise click.UsageError("Give only one of --raw-blood and --processed-blood.")
    if (retest or occupancy) and not is_group_level:
        raise click.UsageError("--retest and --occupancy are for the level group.")
    if with_blood and not reference:
        raise click.UsageError("--with-blood needs --reference.")

    if is_group_level:
        fitting_options["device"] = "cpu"  # it fits nothing, and may run where there is no GPU
    if reference:
        fitting_options["reference_regions"] = (reference,)
        fitting_options["reference_role"] = choose_reference_role(with_blood or None)
    request, execution_options = options.parse_fitting_options(
        interface=Interface.BIDS, **fitting_options
    )
    needs_blood_files = select_input_model(request.settings).needs_blood_files(request.files)
    discovery_options = DiscoveryOptions(
        space=space,
        # The group level takes each result's blood from its record.
        raw_blood=raw_blood or is_group_level or not needs_blood_files,
        processed_blood=processed_blood,
        separate_runs=separate_runs,
        reference=reference,
        labels=segmentation,
    )
    derivative = Derivative(
        bids_root=bids_dir, path=out_dir, request=request, discovery_options=discovery_options
    )

    if is_group_level:
        comparisons = [
            SessionComparison(kind, sessions, regions)
            for kind, sessions in {"retest": retest, "occupancy": occupancy}.items()
            if sessions
        ]
        outcomes = summarise_study(derivative, comparisons)
    else:
        labels = _parse_participant_labels([*participants, *extra_labels])
        fit = level == "participant"
        outcomes = run_participant_level(derivative, labels, execution_options, fit)
    if as_json:
        click.echo(format_json(outcomes))
    _exit_on_failures(outcomes)
    if strict:
        _raise_on_blocking_messages(outcomes)


def _parse_participant_labels(arguments: list[str]) -> set[str]:
    """Return the labels in `arguments`, without "sub-". Commas or spaces may separate them."""
    words = " ".join(arguments).replace(",", " ").split()
    return {word.removeprefix("sub-") for word in words}


def _exit_on_failures(outcomes: list[ScanOutcome]) -> None:
    """If any scan failed, name them all and exit with the lowest of their exit codes."""
    failures = [outcome for outcome in outcomes if outcome.exit_code]
    if failures:
        names = ", ".join(outcome.name for outcome in failures)
        click.echo(f"Error: {len(failures)} of {len(outcomes)} failed: {names}.", err=True)
        raise click.exceptions.Exit(min(outcome.exit_code for outcome in failures))


def _raise_on_blocking_messages(outcomes: list[ScanOutcome]) -> None:
    """Raise BlockingWarningsError with the blocking messages of `outcomes`, if there are any."""
    reasons = [
        f"{outcome.name}: {message}"
        for outcome in outcomes
        for message in outcome.blocking_messages
    ]
    if reasons:
        raise BlockingWarningsError(reasons)
