"""Every public name, compared with the expected names in public_names.json.

Python identifiers become public through enum members, struct fields and `_asdict()`, so a rename
can change a public name unnoticed. Add to the JSON file when a name is added. Changing or removing
a name there is a breaking change, and belongs in the changelog.
"""

import inspect
import json
import shutil
from pathlib import Path

import click
import msgspec.inspect
import pytest

import petfit
from petfit.bids.study_prior import StudyRecord
from petfit.cli import main
from petfit.config.settings import Settings
from petfit.diagnostics import WarningCode
from petfit.inference.map_specs import list_map_specs
from petfit.io.settings import load_settings
from petfit.models.priors.learned import LearnedPrior
from petfit.qc.flags import Flag
from petfit.storage.run_record import RunRecord
from petfit.workflows.check import CheckRecord
from petfit.workflows.compare import ComparisonRecord
from tests import studies

EXPECTED = json.loads(Path(__file__).with_name("public_names.json").read_text())
ROOT_TYPES = {
    "settings file": Settings,
    "prior.json": LearnedPrior,
    "run.json": RunRecord,
    "check --json": CheckRecord,
    "comparison.json": ComparisonRecord,
    "study prior's record": StudyRecord,
}
# Presets and settings that together request every map.
MAP_SETTINGS = {
    "blood": (
        "default",
        {"reference_role": "ratio", "suvr": (0, 60), "free_fraction": 0.1, "delay": "voxel"}
        | {"sampler": "mcmc", "null_order": "blood", "compare_errors": True}
        | {"rate_constants": True, "point_estimates": True},
    ),
    "blood with trapping": (
        "irreversible",
        {"glucose": 5, "lumped_constant": 0.8, "sampler": "smc-prior", "point_estimates": True},
    ),
    "reference": ("default", {"reference_role": "input", "point_estimates": True}),
    "reference with trapping": (
        "irreversible",
        {"reference_role": "input", "point_estimates": True},
    ),
}


def assert_names(section, actual, key=None):
    """Assert that `actual`, as JSON, equals a section of public_names.json or one key of it."""
    expected = EXPECTED[section] if key is None else EXPECTED[section][key]
    assert json.loads(json.dumps(actual)) == expected


def describe_commands(command, path="petfit"):
    """Map each command to its arguments, in order, and its sorted options, with their choices."""
    arguments, options = [], []
    for parameter in command.params:
        choices = getattr(parameter.type, "choices", None)
        suffix = "=" + "|".join(choices) if choices else ""
        if isinstance(parameter, click.Argument):
            arguments.append(f"<argument {len(arguments) + 1}>{suffix}")
        else:
            options += [name + suffix for name in (*parameter.opts, *parameter.secondary_opts)]
    commands = {path: arguments + sorted(options)}
    for name, subcommand in getattr(command, "commands", {}).items():
        commands |= describe_commands(subcommand, f"{path} {name}")
    return commands


def list_schema_keys(node, path=""):
    """Yield `a.b` for each serialised key below a msgspec type, and `a.b=c` for each literal.

    Settings, priors and warning codes are pinned separately, so nested ones appear as `<name>`.
    """
    nested = {Settings: "settings file", LearnedPrior: "prior.json", WarningCode: "warning code"}
    if path and getattr(node, "cls", None) in nested:
        yield f"{path}=<{nested[node.cls]}>"
    elif isinstance(node, msgspec.inspect.LiteralType):
        yield from (f"{path}={value}" for value in node.values)
    elif isinstance(node, msgspec.inspect.EnumType):
        yield from (f"{path}={member.value}" for member in node.cls)
    elif hasattr(node, "fields"):
        if getattr(node, "tag_field", None):
            yield f"{path}.{node.tag_field}={node.tag}"
        is_array = isinstance(node, msgspec.inspect.NamedTupleType) or getattr(
            node, "array_like", False
        )
        for index, field in enumerate(node.fields):
            key = f"{path}[{index}]" if is_array else f"{path}.{field.encode_name}".lstrip(".")
            yield key
            yield from list_schema_keys(field.type, key)
    else:
        children = [*getattr(node, "types", ()), *getattr(node, "item_types", ())]
        names = [name for name in ("type", "item_type", "value_type") if hasattr(node, name)]
        for child in children + [getattr(node, name) for name in names]:
            yield from list_schema_keys(child, path)


def list_json_keys(value, path=""):
    """Return the sorted dotted paths of all keys in decoded JSON. List indices are omitted."""
    keys = set()
    if isinstance(value, dict):
        for key, child in value.items():
            keys |= {path + key, *list_json_keys(child, f"{path}{key}.")}
    elif isinstance(value, list):
        for child in value:
            keys.update(list_json_keys(child, path))
    return sorted(keys)


def describe_files(directory):
    """Map each file below `directory` to its column names if it is a table, or else to None."""
    return {
        path.relative_to(directory).as_posix(): (
            path.read_text().partition("\n")[0].replace("\t", " ")
            if path.suffix in (".tsv", ".csv")
            else None
        )
        for path in sorted(directory.rglob("*"))
        if path.is_file()
    }


@pytest.fixture(scope="module")
def simulation(cli, tmp_path_factory):
    """Return the directory of a small phantom that has a reference region."""
    directory = tmp_path_factory.mktemp("simulation")
    cli("simulate", "-o", directory, "--voxels", 520, "--reference")
    return directory


@pytest.fixture
def dataset(tmp_path):
    """Return the root of a BIDS data set with one table of two regional TACs, and its blood."""
    prefix = tmp_path / "dataset/sub-01/pet/sub-01"
    prefix.parent.mkdir(parents=True)
    (tmp_path / "dataset/dataset_description.json").write_text("{}")
    Path(f"{prefix}_pet.json").write_text('{"Units": "kBq/mL", "TracerRadionuclide": "C11"}')
    tacs = {"frame_start": studies.FRAME_START, "frame_end": studies.FRAME_END}
    for name, k2 in {"cortex": 0.05, "cerebellum": 0.1}.items():
        (tacs[name],) = studies.add_noise(studies.solve_ode(0.2, k2, vb=0.04)[0], 0.02, 1)
    blood = {"time[s]": studies.BLOOD_TIME, "plasma[kBq/mL]": studies.PLASMA}
    blood["whole_blood[kBq/mL]"] = studies.WHOLE_BLOOD
    Path(f"{prefix}_tacs.tsv").write_text(studies.format_table(tacs, "\t"))
    Path(f"{prefix}_recording-manual_blood.tsv").write_text(studies.format_table(blood, "\t"))
    return tmp_path / "dataset"


def test_commands_options_and_choices():
    assert_names("commands", describe_commands(main))


def test_package_exports():
    assert_names("package exports", sorted(petfit.__all__))
    assert petfit.InputError.__name__ == "InputError"
    assert_names("InputError's built-in base", petfit.InputError.__mro__[1].__name__)


def test_fit_parameters():
    # Its other keywords are the keys of a settings file, and those of `stated` in run.json.
    parameters = inspect.signature(petfit.fit).parameters.values()
    names = [item.name for item in parameters if item.kind != item.VAR_KEYWORD]
    assert_names("fit parameters", names)


def test_fit_result_attributes():
    tacs = studies.add_noise(studies.solve_ode(0.2, 0.05, vb=0.04)[0], 0.02, 2)
    result = studies.fit_with_blood(tacs, labels=[1, 2])
    assert [name for name in EXPECTED["fit result attributes"] if not hasattr(result, name)] == []
    assert all(getattr(result, name) is values for name, values in result.maps.items())
    # Users read these as attributes, which an explicit serialised name would not preserve.
    for section, record in {"settings file": result.settings, "prior.json": result.prior}.items():
        names = [key for key in EXPECTED["schemas"][section] if key.isidentifier()]
        assert [name for name in names if not hasattr(record, name)] == []
    actual = {
        "maps": list(result.maps),
        "regions": list(result.regions),
        "seconds": sorted(result.seconds),
        "flag_counts": list(result.flag_counts),
        "to_frame": list(result.to_frame("maps")),
    }
    assert_names("fit result keys", actual)


@pytest.mark.parametrize("name", ROOT_TYPES)
def test_schema_keys(name):
    keys = sorted(set(list_schema_keys(msgspec.inspect.type_info(ROOT_TYPES[name]))))
    assert_names("schemas", keys, name)


def test_warning_codes():
    assert_names("warning codes", sorted(code.value for code in WarningCode))


def test_flag_bits():
    # Their serialised names are the keys of `flag_counts`, which is in the order of the bits.
    names = EXPECTED["fit result keys"]["flag_counts"]
    assert_names("flag bits", dict(zip(names, map(int, Flag), strict=True)))


@pytest.mark.parametrize("name", MAP_SETTINGS)
def test_map_names_and_their_bids_names(name):
    specs = list_map_specs(load_settings(*MAP_SETTINGS[name]))
    assert_names("maps", [f"{spec.name} {spec.bids_name}" for spec in specs], name)


def test_simulate_files(simulation):
    assert_names("files", describe_files(simulation), "simulate")
    parameters = json.loads((simulation / "phantom.json").read_text())
    assert_names("json keys", list_json_keys(parameters), "phantom.json")


def test_run_files_and_json_keys(cli, simulation, tmp_path):
    """A real record also has the keys of its dictionaries, which the schema does not list."""
    shutil.copytree(simulation, tmp_path, dirs_exist_ok=True)
    options = ["--reference", tmp_path / "reference.nii.gz", "--point-estimates", "--json"]
    options += ["--labels", tmp_path / "true_regions.nii.gz", "-o", tmp_path / "results"]
    record = json.loads(cli("run", tmp_path / "scan.nii.gz", *options).stdout)
    assert_names("files", describe_files(tmp_path / "results"), "run")
    del record["settings"], record["stated"], record["recipe"]["settings"]
    assert_names("json keys", list_json_keys(record), "run --json")


def test_curves_files_and_json_keys(cli, dataset, tmp_path):
    options = ["--stability", "--shared-k1-k2", "--json", "-o", tmp_path / "results"]
    record = json.loads(cli("curves", dataset / "sub-01/pet/sub-01_tacs.tsv", *options).stdout)
    assert_names("files", describe_files(tmp_path / "results"), "curves")
    del record["settings"], record["stated"], record["recipe"]["settings"]
    assert_names("json keys", list_json_keys(record), "curves --json")

    options = ["-o", tmp_path / "show/figure.svg", "--draws", tmp_path / "show/draws.tsv"]
    (tmp_path / "show").mkdir()
    cli("show", tmp_path / "results", "--curve", "cortex", *options)
    assert_names("files", describe_files(tmp_path / "show"), "show")


def test_bids_files_and_json_keys(cli, dataset, tmp_path):
    for level in ("participant", "group"):
        result = cli("bids", dataset, tmp_path / "results", level, "--json")
        (outcome,) = json.loads(result.stdout)
        assert_names("json keys", list(outcome), "bids --json")
        assert (outcome["kind"], outcome["status"]) == ("regions", "fitted")
    assert_names("files", describe_files(tmp_path / "results"), "bids")
    sidecar = json.loads(next((tmp_path / "results").rglob("*_kinpar.json")).read_text())
    assert_names("json keys", list_json_keys(sidecar), "bids sidecar")
