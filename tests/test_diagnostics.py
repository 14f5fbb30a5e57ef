"""Diagnostics and InputErrors keep their sources and remedies until they are formatted."""

import importlib
import pickle
from pathlib import Path

import pytest

import petfit
from petfit.diagnostics import Diagnostic, ProcessingLog, StoredDiagnostic, WarningCode
from petfit.errors import (
    DeviceError,
    InputError,
    Interface,
    OutputDirectoryError,
    Remedy,
    format_error,
    prefix_errors,
)

REMEDY = Remedy(default="Give --input.", bids="Add a _blood.tsv.")
ADVICE_BY_INTERFACE = {Interface.DEFAULT: REMEDY.default, Interface.BIDS: REMEDY.bids}


class ExampleDiagnostic(Diagnostic, frozen=True):
    code = WarningCode.BLOOD_GAP
    gap_seconds: float

    def describe(self):
        return f"The gap is {self.gap_seconds:g} s."


class DiagnosticWithRemedy(ExampleDiagnostic, frozen=True):
    remedy = REMEDY


@pytest.fixture(scope="module")
def diagnostic_classes():
    """Every subclass of Diagnostic in petfit that has a fixed code, which excludes stored ones."""
    package_directory = Path(petfit.__file__).parent
    for path in package_directory.rglob("*.py"):
        # Other modules may need an optional dependency, and cannot define a subclass.
        if "Diagnostic" in path.read_text(encoding="utf-8"):
            parts = path.relative_to(package_directory.parent).with_suffix("").parts
            importlib.import_module(".".join(parts))
    classes = Diagnostic.__subclasses__()
    for diagnostic_class in classes:
        classes.extend(diagnostic_class.__subclasses__())
    return [
        diagnostic_class
        for diagnostic_class in classes
        if diagnostic_class.__module__.startswith("petfit.")
        and diagnostic_class is not StoredDiagnostic
    ]


def test_every_diagnostic_class_has_warning_code(diagnostic_classes):
    assert [cls for cls in diagnostic_classes if not isinstance(cls.code, WarningCode)] == []


def test_every_warning_code_has_diagnostic_class(diagnostic_classes):
    assert {cls.code for cls in diagnostic_classes} == set(WarningCode)


def test_every_concrete_diagnostic_class_implements_describe(diagnostic_classes):
    leaf_classes = [cls for cls in diagnostic_classes if not cls.__subclasses__()]
    assert [cls for cls in leaf_classes if cls.describe is Diagnostic.describe] == []


def test_add_source_returns_copy_with_outermost_source_first():
    original = ExampleDiagnostic(60)
    actual = original.add_source(Path("blood.csv")).add_source("sub-01")
    assert actual == ExampleDiagnostic(60, sources=("sub-01", "blood.csv"))
    assert actual.format_message() == "sub-01: blood.csv: The gap is 60 s."
    assert original.format_message() == "The gap is 60 s."


@pytest.mark.parametrize("interface", Interface)
def test_format_message_appends_remedy_for_interface(interface):
    actual = DiagnosticWithRemedy(60).add_source("a.csv").format_message(interface)
    assert actual == f"a.csv: The gap is 60 s. {ADVICE_BY_INTERFACE[interface]}"
    assert ExampleDiagnostic(60).format_message(interface) == "The gap is 60 s."


def test_stored_diagnostic_keeps_code_and_text():
    diagnostic = StoredDiagnostic(WarningCode.HEAD_MOVED, "The head moved.")
    assert diagnostic.code is WarningCode.HEAD_MOVED
    assert diagnostic.add_source("sub-01").format_message() == "sub-01: The head moved."


@pytest.mark.parametrize(
    "diagnostic",
    [DiagnosticWithRemedy(60), StoredDiagnostic(WarningCode.HEAD_MOVED, "The head moved.")],
)
def test_diagnostic_round_trips_through_pickle(diagnostic):
    expected = diagnostic.add_source("sub-01")
    actual = pickle.loads(pickle.dumps(expected))
    assert actual == expected
    assert actual.code is expected.code
    assert actual.format_message(Interface.BIDS) == expected.format_message(Interface.BIDS)


def test_processing_log_keeps_order_and_separates_file_names():
    log = ProcessingLog()
    log.add_step("The rows are sorted.", Path("a.csv"), "b.csv")
    log.add_step("Plasma is used as it is.")
    log.add_diagnostics(ExampleDiagnostic(2), ExampleDiagnostic(1))
    assert log.steps[0].description == "The rows are sorted."
    assert [step.format_message() for step in log.steps] == [
        "a.csv, b.csv: The rows are sorted.",
        "Plasma is used as it is.",
    ]
    assert log.diagnostics == [ExampleDiagnostic(2), ExampleDiagnostic(1)]


@pytest.mark.parametrize("interface", Interface)
def test_format_error_appends_remedy_for_interface(interface):
    actual = format_error(InputError("no blood.", REMEDY), interface)
    assert actual == f"no blood. {ADVICE_BY_INTERFACE[interface]}"
    assert format_error(InputError("no blood."), interface) == "no blood."


def test_format_error_omits_empty_remedy():
    error = InputError("no blood.", Remedy(default="Give --input.", bids=""))
    assert format_error(error, Interface.BIDS) == "no blood."


@pytest.mark.parametrize("error_class", [InputError, OutputDirectoryError, DeviceError])
def test_input_error_round_trips_through_pickle(error_class):
    """Errors are pickled when a worker process raises them."""
    actual = pickle.loads(pickle.dumps(error_class("no blood.", REMEDY)))
    assert type(actual) is error_class
    assert str(actual) == "no blood. Give --input."
    assert format_error(actual, Interface.BIDS) == "no blood. Add a _blood.tsv."


def test_prefix_errors_adds_sources_and_keeps_remedy():
    with pytest.raises(InputError) as raised, prefix_errors("sub-01"), prefix_errors(Path("a.csv")):
        raise InputError("no blood.", REMEDY)
    assert raised.value.cause == "sub-01: a.csv: no blood."
    assert raised.value.remedy == REMEDY


@pytest.mark.parametrize(
    "source, error",
    [(None, InputError("no blood.")), ("a.csv", DeviceError("no GPU.")), ("a.csv", ValueError())],
)
def test_prefix_errors_reraises_unchanged_without_source_or_input_fault(source, error):
    with pytest.raises(type(error)) as raised, prefix_errors(source):
        raise error
    assert raised.value is error
