"""No message of `petfit bids` recommends an option that the command lacks."""

import ast
import re
from pathlib import Path

import pytest

import petfit
from petfit.cli import main
from tests.bids import layouts

# Strings that name an option of `petfit run`, and that `petfit bids` never prints.
EXEMPT_STRINGS = {
    "the --frames sidecar",  # names a file that was given with that option
    "--reference with --input",  # a map's condition, in the documentation's list of outputs
}


def get_option_names(command_name):
    return {name for parameter in main.commands[command_name].params for name in parameter.opts}


def find_recommended_options(text):
    """Return the options in a message, except those quoted as part of `petfit run`."""
    return set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", re.sub(r"`petfit run [^`]*`", "", text)))


def collect_strings(node, excluded_field):
    """Yield the string literals under `node`, except docstrings and one field of each Remedy."""
    match node:
        case ast.Expr(value=ast.Constant()):
            return
        case ast.Constant(value=str(text)):
            yield text
        case ast.Call(func=ast.Name(id="Remedy")):
            fields = dict(zip(("default", "bids"), node.args, strict=False))
            fields |= {keyword.arg: keyword.value for keyword in node.keywords}
            del fields[excluded_field]
            (value,) = fields.values()
            yield from collect_strings(value, excluded_field)
        case _:
            for child in ast.iter_child_nodes(node):
                yield from collect_strings(child, excluded_field)


def test_only_default_remedies_name_options_that_bids_lacks():
    unavailable_options = get_option_names("run") - get_option_names("bids")
    modules = [
        ast.parse(path.read_text("utf-8"))
        for path in Path(petfit.__file__).parent.rglob("*.py")
        if path.parent.name != "cli"
    ]

    def find_unavailable_advice(excluded_field):
        return {
            text
            for module in modules
            for text in collect_strings(module, excluded_field)
            if "--" in text and find_recommended_options(text) & unavailable_options
        }

    assert find_unavailable_advice(excluded_field="default") == EXEMPT_STRINGS
    # The default remedies show that the search detects such advice.
    assert find_unavailable_advice(excluded_field="bids") > EXEMPT_STRINGS


@pytest.mark.parametrize(
    "sidecar_overrides, options, remedy",
    [
        ({}, [], "Put the scan's BIDS _blood.tsv files beside it."),
        ({"FrameDuration": None}, [], "FrameTimesStart and FrameDuration in the _pet.json."),
        ({}, ["--delay", "region"], "needs --labels."),
    ],
    ids=["no blood", "no frames", "no labels"],
)
def test_every_report_of_failure_has_bids_remedy(cli, tmp_path, sidecar_overrides, options, remedy):
    layouts.write_raw_scan(tmp_path, "sub-1", layouts.FULL_RUN, **sidecar_overrides)
    if options:
        layouts.write_blood(tmp_path / "sub-1/pet/sub-1_recording-manual_blood.tsv")
    output_directory = tmp_path / "out"
    command = ["bids", tmp_path, output_directory]
    result = cli(*command, "participant", "--json", "--config", "fixed", *options, code=2)
    cli(*command, "group")
    error_text = next(output_directory.rglob("*error.txt")).read_text()
    group_text = (output_directory / "group.tsv").read_text()
    for text in (result.stdout, result.stderr, error_text, group_text):
        assert remedy in text
        assert find_recommended_options(text) <= get_option_names("bids")
