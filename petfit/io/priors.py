"""Read and format prior.json, the learned prior that a run saves for reuse."""

from pathlib import Path

import msgspec

from petfit.errors import InputError
from petfit.io.files import InputFileRegistry, convert_and_validate, parse_json, prefix_read_errors
from petfit.models.priors.learned import LearnedPrior

PRIOR_FILE = "prior.json"


def format_prior(prior: LearnedPrior) -> str:
    """Return `prior` as the indented text of a prior.json file."""
    return msgspec.json.format(msgspec.json.encode(prior), indent=1).decode() + "\n"


def read_prior(path: Path) -> LearnedPrior:
    """Read a saved prior. `path` is the file, or the output directory that holds it."""
    if path.is_dir():
        path /= PRIOR_FILE
    with prefix_read_errors(path):
        if not path.exists():
            raise InputError(
                f"no such file. A prior is learned, standard, or a run's {PRIOR_FILE}."
            )
        fields = parse_json(InputFileRegistry().read_text(path))
        return convert_and_validate(fields, LearnedPrior, f"is not a run's {PRIOR_FILE}")
