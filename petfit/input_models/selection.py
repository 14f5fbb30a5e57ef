"""The one place that decides which kind of input a fit has."""

from petfit.config.request import InputFiles
from petfit.config.settings import ReferenceRole, Settings
from petfit.errors import InputError
from petfit.input_models.base import InputModel
from petfit.input_models.blood import ArterialInput, BloodPoolInput
from petfit.input_models.reference import ReferenceTissueInput

_NO_FILES = InputFiles()


def validate_array_sources(blood: object, pool: object, reference: object) -> None:
    """Raise an InputError if all the sources are None. Only files can be discovered later."""
    if blood is None and pool is None and reference is None:
        raise InputError("there is no input. Give blood_time and plasma, or a reference.")


def choose_reference_role(blood: object, pool: object = None) -> ReferenceRole:
    """Return the role of a reference tissue: a divisor of V_D beside blood, or else the input.

    `blood` and `pool` are the other sources, as arrays, paths or options, or None if not given.
    """
    return "input" if blood is None and pool is None else "ratio"


def select_input_model(
    settings: Settings, files: InputFiles = _NO_FILES, has_pool: bool = False
) -> type[InputModel]:
    """Return the InputModel subclass for a fit with these `settings` and `files`.

    `has_pool` declares a blood pool that comes as an array, and so is not among the files.
    """
    if settings.reference_role == "input":
        return ReferenceTissueInput
    return BloodPoolInput if has_pool or files.input_mask else ArterialInput
