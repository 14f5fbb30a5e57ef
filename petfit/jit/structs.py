"""Fixed-size records, which kernels pass as one pointer and may modify in place.

A struct is declared as an annotated class, which is never instantiated. `float` is float32, `int`
is int64, and `Annotated[Array, 3, 4]` is a float32 array of that shape. Structs may nest.

At run time a record is a numpy structured scalar. It is typed as its struct, so that Python reads
its fields as kernels do, and mypy checks their names. Scalar fields are numpy scalars, so
arithmetic on a `float` field has float32 precision.
"""

import functools
from annotationlib import get_annotations
from collections.abc import Hashable, Iterator
from typing import Any, Protocol, cast, get_args, overload

import numpy as np

from petfit.numerics.arrays import Array

_SCALAR_DTYPES = {float: np.float32, int: np.int64, bool: np.bool_}


class StructArray[T](Protocol):
    """A numpy structured array of records. An integer index gives a writable view of one."""

    @overload
    def __getitem__(self, index: int | np.integer, /) -> T: ...
    @overload
    def __getitem__(self, index: slice | Array, /) -> StructArray[T]: ...
    def __setitem__(self, index: int | slice | Array, value: T | StructArray[T], /) -> None: ...
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[T]: ...
    def __array__(self) -> Array: ...


def allocate[T](struct: type[T]) -> T:
    """Return one zeroed record of `struct`. Its array and struct fields are writable views."""
    return allocate_array(struct, 1)[0]


def allocate_array[T](struct: type[T], count: int) -> StructArray[T]:
    """Return `count` zeroed records of `struct` in one contiguous array."""
    dtype = np.dtype((_Record, _make_dtype(cast(Hashable, struct))))
    return cast(StructArray[T], np.zeros(count, dtype))


def copy_struct[T](record: T) -> T:
    """Return a copy of `record` that shares no memory with it."""
    return _get_first_record(np.array(view_as_array(record)))


def view_as_array[T](record: T) -> StructArray[T]:
    """Return an array of length 1 that shares the memory of `record`."""
    return cast(StructArray[T], np.asarray(record).reshape(1))


def get_columns[T](array: StructArray[T]) -> T:
    """Return a writable view of `array` in which every field has a leading axis of records."""
    return cast(T, np.asarray(array).view(_Columns))


def get_records[T](columns: T) -> StructArray[T]:
    """Return the array of records that `columns` views. This inverts `get_columns`."""
    return cast(StructArray[T], np.asarray(columns))


class _Record(np.void):  # type: ignore[misc]  # final only in numpy's stubs
    """A structured scalar whose fields are attributes.

    Unlike `np.record`, it gives a field such as `mean` precedence over numpy's own attribute, and
    rejects an assignment to an unknown field.
    """

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        if name not in super().__getattribute__("dtype").fields:
            return super().__getattribute__(name)
        value = self[name]
        return value.view((_Record, value.dtype)) if isinstance(value, np.void) else value

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __reduce__(self) -> tuple[Any, ...]:
        # numpy restores a scalar that owns its memory, whose fields are copies and not views.
        return _get_first_record, (view_as_array(self),)


class _Columns(np.ndarray):
    """A structured array whose fields are attributes, as in `_Record`."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        if name not in (super().__getattribute__("dtype").fields or ()):
            return super().__getattribute__(name)
        column = np.asarray(self)[name]
        if column.dtype.fields is None:
            return column
        return column.view((_Record, column.dtype), _Columns)

    def __setattr__(self, name: str, value: Any) -> None:
        np.asarray(self)[name] = value

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def _get_first_record(array: Array) -> Any:
    return array[0]


@functools.cache
def _make_dtype(annotation: Any) -> Any:
    """Convert a struct, or the annotation of one of its fields, to a numpy dtype."""
    if annotation in _SCALAR_DTYPES:
        return _SCALAR_DTYPES[annotation]
    if shape := get_args(annotation)[1:]:
        return (np.float32, shape)
    fields = [(name, _make_dtype(field)) for name, field in get_annotations(annotation).items()]
    return np.dtype(fields, align=True)
