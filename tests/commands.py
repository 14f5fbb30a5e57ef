"""Command lines, and the directories that they write."""

import csv
import io


def make_run_arguments(
    input_directory, output, scan="scan.nii.gz", mask="mask.nii.gz", blood="blood.csv"
):
    """Return the arguments of `petfit run` for the files of a phantom."""
    return [
        "run",
        input_directory / scan,
        "--mask",
        input_directory / mask,
        "--input",
        input_directory / blood,
        "-o",
        output,
    ]


def read_files(directory):
    """Return the content of each file in `directory`, by name."""
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def read_reproducible_files(directory):
    """Return `read_files`, with the two files that hold timestamps left empty."""
    return read_files(directory) | {"run.json": b"", "report.html": b""}


def parse_tsv(text):
    """Return the rows of a TSV table as dictionaries of strings."""
    return list(csv.DictReader(io.StringIO(text), delimiter="\t"))
