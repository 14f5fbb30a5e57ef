"""Build a Request from a preset or a settings file, and from the user's options."""

import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from petfit.config.input_options import InputOptions
from petfit.config.request import InputFiles, Request
from petfit.config.settings import Settings
from petfit.errors import InputError, Interface, prefix_errors
from petfit.estimation.empirical_bayes.gaussian_mixture import merge_priors
from petfit.input_models.selection import choose_reference_role, select_input_model
from petfit.io.files import (
    InputFileRegistry,
    convert_and_validate,
    make_syntax_error,
    prefix_read_errors,
)
from petfit.io.priors import read_prior
from petfit.models.priors.learned import LearnedPrior

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A wheel has the presets inside the package, and a checkout has them beside it.
_PRESET_DIRECTORY = _PACKAGE_DIRECTORY / "configs"
if not _PRESET_DIRECTORY.is_dir():
    _PRESET_DIRECTORY = _PACKAGE_DIRECTORY.parent / "configs"
_PRIOR_KINDS = ("learned", "standard")
# A settings file may override single keys of these sections, whereas it replaces a whole prior.
_MERGED_SECTIONS = ("smc", "mcmc", "smc_prior")
# So that a mistyped path is reported as a missing file, and not as an unknown region.
_FILE_EXTENSION = re.compile(r"\.(nii|gz|zst|mgz|hdr|img|[ct]sv|txt|tac|xlsx)$", re.IGNORECASE)


def make_request(
    config: str | os.PathLike[str] = "default",
    interface: Interface = Interface.DEFAULT,
    **keywords: Any,
) -> Request:
    """Sort `keywords` into input files, input options and settings, and validate them.

    Args:
        config: The name of a preset, or the path of a settings file.
        interface: The interface whose options the job's messages may recommend.
        **keywords: Fields of InputFiles, InputOptions or Settings. None means "not given".
            `reference` may be a path, or the names of regions.
    """
    values = {key: value for key, value in keywords.items() if value is not None}
    if "reference" in values:
        role = choose_reference_role(values.get("blood") or None, values.get("input_mask"))
        values.setdefault("reference_role", role)
        values |= _parse_reference(str(values.pop("reference")))
    file_keys = [field.name for field in fields(InputFiles) if field.name in values]
    files = {key: values.pop(key) for key in file_keys}
    option_keys = [key for key in InputOptions.__struct_fields__ if key in values]
    options = {key: _convert_to_builtin(values.pop(key)) for key in option_keys}
    return Request(
        settings=load_settings(config, values),
        options=convert_and_validate(options, InputOptions, "bad option"),
        files=InputFiles(**files),
        preset=str(config),
        interface=interface,
    )


def load_settings(config: str | os.PathLike[str], overrides: Mapping[str, Any]) -> Settings:
    """Return the default preset, overridden by `config` and then by `overrides`.

    `config` is the name of a preset or the path of a TOML file. An override of None is ignored.
    """
    presets = {path.stem: path for path in sorted(_PRESET_DIRECTORY.glob("*.toml"))}
    path = presets.get(str(config), Path(config))
    if not path.exists():
        raise InputError(
            f"{config}: no such preset or settings file. The presets are {', '.join(presets)}."
        )
    values = _read_toml(presets["default"])
    with prefix_read_errors(path):
        if not (file_values := _read_toml(path)):
            raise InputError("holds no settings. Add some, or leave out --config.")
        _merge_values(values, _resolve_prior(file_values, path.parent))
        _convert_to_settings(values)
    _merge_values(values, _resolve_prior(overrides, Path()))
    return _convert_to_settings(values)


def _parse_reference(reference: str) -> dict[str, Any]:
    """Return `reference` as the input file or the input option that it stands for."""
    if _FILE_EXTENSION.search(reference) or os.path.isfile(reference):  # noqa: PTH113
        return {"reference": Path(reference)}
    return {"reference_regions": (reference.strip(),)}


def _resolve_prior(values: Mapping[str, Any], directory: Path) -> Mapping[str, Any]:
    """Return `values` with the saved priors that its `prior` names merged into `saved_prior`.

    Paths are relative to `directory`. If `prior` names a kind of prior, `saved_prior` is empty,
    which clears one from an earlier layer of settings.

    Raises:
        InputError: The saved priors are for different kinetic models.
    """
    values = {key.lower(): value for key, value in values.items()}
    prior = values.get("prior")
    if not prior:
        return values | {"prior": None}
    sources: list[Any] = list(prior) if isinstance(prior, list | tuple) else [prior]
    if not all(isinstance(source, str | os.PathLike | LearnedPrior) for source in sources):
        return values | {"saved_prior": {}}
    if len(sources) == 1 and str(sources[0]).strip().lower() in _PRIOR_KINDS:
        return values | {"prior": sources[0], "saved_prior": {}}
    priors = [
        source if isinstance(source, LearnedPrior) else read_prior(directory / source)
        for source in sources
    ]
    if not all(map(priors[0].has_same_model, priors)):
        raise InputError("the saved priors are for different kinetic models. Give those of one.")
    return values | {"prior": "learned", "saved_prior": msgspec.to_builtins(merge_priors(priors))}


def _merge_values(values: dict[str, Any], overrides: Mapping[str, Any]) -> None:
    """Apply `overrides` to `values` in place, with keys and strings in lower case."""
    for key, value in overrides.items():
        key = key.lower()
        if key in _MERGED_SECTIONS and isinstance(value, Mapping):
            _merge_values(values[key], value)
        elif isinstance(value, str):
            values[key] = value.strip().lower()
        elif value is not None:
            values[key] = _convert_to_builtin(value)


def _convert_to_builtin(value: object) -> object:
    """Convert a numpy scalar or array to a Python scalar or list. Other values are unchanged."""
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def _read_toml(path: Path) -> dict[str, Any]:
    text = "\n".join(InputFileRegistry().read_text(path).splitlines())
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise make_syntax_error("TOML", error.msg, text, error.lineno) from None


def _convert_to_settings(values: dict[str, Any]) -> Settings:
    """Convert `values` to Settings. Raise InputError if invalid or unsuited to the input model."""
    saved_prior = values.get("saved_prior") or None
    settings = convert_and_validate(values | {"saved_prior": saved_prior}, Settings, "bad setting")
    with prefix_errors("bad setting"):
        select_input_model(settings).validate_settings(settings)
    return settings
