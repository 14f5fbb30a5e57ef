"""The records that Python and kernels share: their layout, views, copies and pickling."""

import copy
import pickle
from typing import Annotated

import numpy as np
import pytest

from petfit.jit.compiler import entry_point
from petfit.jit.structs import (
    allocate,
    allocate_array,
    copy_struct,
    get_columns,
    get_records,
    view_as_array,
)
from petfit.numerics.arrays import Array


class Moments:
    # Both names are also attributes of numpy's scalars and arrays.
    mean: Annotated[Array, 2, 3]
    size: int


class State:
    is_enabled: bool
    weight: float
    values: Annotated[Array, 4]
    moments: Moments


def make_state():
    state = allocate(State)
    state.is_enabled = True
    state.weight = 0.5
    state.values = [1, 2, 3, 4]
    state.moments.mean[1, 2] = 6
    state.moments.size = 7
    return state


def get_bytes(record):
    return view_as_array(record).tobytes()


def test_allocate_returns_zeroed_record_with_declared_types():
    state = allocate(State)
    assert not any(get_bytes(state))
    assert type(state.is_enabled) is np.bool_
    assert type(state.weight) is np.float32
    assert type(state.moments.size) is np.int64
    assert state.values.shape == (4,)
    assert state.moments.mean.shape == (2, 3)
    assert state.moments.mean.dtype == np.float32


def test_record_array_and_struct_fields_are_writable_views():
    state = allocate(State)
    values = state.values
    moments = state.moments
    values[2] = 3
    moments.size = 7
    moments.mean[1] = 6
    assert state.values.tolist() == [0, 0, 3, 0]
    assert state.moments.size == 7
    assert state.moments.mean.tolist() == [[0, 0, 0], [6, 6, 6]]


def test_record_copies_assigned_struct():
    moments = allocate(Moments)
    moments.size = 7
    state = allocate(State)
    state.moments = moments
    moments.size = 8
    assert state.moments.size == 7


def test_array_index_is_view_of_one_record():
    states = allocate_array(State, 3)
    states[1].moments.size = 7
    assert [state.moments.size for state in states] == [0, 7, 0]


def test_view_as_array_shares_memory_with_record():
    state = allocate(State)
    states = view_as_array(state)
    states[0].weight = 2
    assert len(states) == 1
    assert state.weight == 2


def test_get_columns_returns_writable_view_with_leading_axis():
    states = allocate_array(State, 3)
    columns = get_columns(states)
    columns.weight = [1, 2, 3]
    columns.moments.size[2] = 7
    assert type(columns.weight) is np.ndarray
    assert columns.moments.mean.shape == (3, 2, 3)
    assert [state.weight for state in states] == [1, 2, 3]
    assert [state.moments.size for state in states] == [0, 0, 7]


def test_get_records_inverts_get_columns():
    columns = get_columns(allocate_array(State, 3))
    get_records(columns)[1] = make_state()
    assert columns.weight.tolist() == [0, 0.5, 0]
    assert get_records(columns)[1].moments.size == 7
    assert get_columns(get_records(columns)[[1, 0]]).moments.size.tolist() == [7, 0]


def round_trip_pickle(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("copy_record", [copy_struct, round_trip_pickle])
def test_copied_record_is_equal_writable_and_independent(copy_record):
    original = make_state()
    duplicate = copy_record(original)
    assert view_as_array(duplicate) == view_as_array(original)
    duplicate.weight = 2
    duplicate.values[0] = 9
    duplicate.moments.mean[0, 0] = 9
    assert (duplicate.weight, duplicate.values[0], duplicate.moments.mean[0, 0]) == (2, 9, 9)
    assert get_bytes(original) == get_bytes(make_state())


@pytest.mark.parametrize("copy_record", [copy_struct, round_trip_pickle])
def test_copied_nested_record_is_independent_of_parent(copy_record):
    state = make_state()
    moments = copy_record(state.moments)
    moments.size += 1
    assert (moments.size, state.moments.size) == (8, 7)


@pytest.mark.parametrize("copy_columns", [copy.deepcopy, round_trip_pickle])
def test_copied_columns_keep_their_fields(copy_columns):
    columns = copy_columns(get_columns(view_as_array(make_state())))
    assert columns.weight.tolist() == [0.5]
    assert columns.moments.size.tolist() == [7]


@pytest.mark.parametrize(
    "struct",
    [allocate(State), allocate(State).moments, get_columns(allocate_array(State, 2))],
    ids=["record", "nested record", "columns"],
)
def test_unknown_field_is_rejected(struct):
    with pytest.raises(AttributeError, match="missing_field"):
        _ = struct.missing_field
    with pytest.raises(ValueError, match="missing_field"):
        struct.missing_field = 1


@entry_point
def accumulate_moments(state):
    state.moments.mean[0, 1] = state.weight * state.values[3]
    state.moments.size += 1


@pytest.mark.parametrize("make_record", [make_state, lambda: round_trip_pickle(make_state())])
def test_kernel_modifies_record_in_place(make_record):
    state = make_record()
    accumulate_moments(state)
    assert state.moments.mean.tolist() == [[0, 2, 0], [0, 0, 6]]
    assert state.moments.size == 8
