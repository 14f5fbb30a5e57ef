"""Register the types and functions of `lanes.py` with numba, for any target with an `Emitter`.

numba needs two callbacks for each function: a typer, which gives the result's type, and a lowering,
which emits LLVM IR. Most lowerings call the `Emitter` method that has the function's name.
"""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import lower_builtin, models, type_callable

from petfit.jit import lanes

type Typer = Callable[..., types.Type | None]  # gives None for arguments that it does not accept
type Lowering = Callable[[BaseContext, ir.IRBuilder, Signature, Sequence[ir.Value]], ir.Value]

FLOAT = ir.FloatType()
INTEGER = ir.IntType(32)
# The layout of an IEEE 754 float32.
_MANTISSA_BITS = 23
_EXPONENT_BIAS = 127


class LanesType(types.Type):
    """The numba type of `Lanes`."""


class MaskType(types.Type):
    """The numba type of a comparison of `Lanes`."""


class RowsType(types.Type):
    """The numba type of `Rows`."""


_lanes = LanesType("Lanes")
_mask = MaskType("Mask")
_rows = RowsType("Rows")


class Emitter(ABC):
    """A generator of LLVM IR for the functions of `lanes.py`, which its methods are named after.

    A subclass for one target sets the LLVM types, and implements the hardware-specific methods.
    """

    lanes_type: ClassVar[ir.Type]
    bits_type: ClassVar[ir.Type]  # `lanes_type` reinterpreted as integers
    mask_type: ClassVar[ir.Type]
    rows_type: ClassVar[ir.Type]
    frame_fraction: ClassVar[float] = 1.0  # of the CPU's frame capacity

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    @classmethod
    def install(cls, register_model: Callable[..., Any]) -> None:
        """Use this emitter for the numba target that `register_model` belongs to."""

        class Model(models.PrimitiveModel):
            emitter = cls

            def __init__(self, manager: object, numba_type: types.Type) -> None:
                llvm_types = {_lanes: cls.lanes_type, _mask: cls.mask_type, _rows: cls.rows_type}
                super().__init__(manager, numba_type, llvm_types[numba_type])

        for type_class in (LanesType, MaskType, RowsType):
            register_model(type_class)(Model)

    def call_intrinsic(
        self, name: str, result_type: ir.Type, *operands: ir.Value, **options: object
    ) -> ir.Value:
        """Emit a call of the intrinsic `llvm.{name}`. `options` go to `IRBuilder.call`."""
        function_type = ir.FunctionType(result_type, [operand.type for operand in operands])
        module = self.builder.module
        function = cgutils.get_or_insert_function(module, function_type, f"llvm.{name}")
        return self.builder.call(function, operands, **options)

    def apply_arithmetic(self, instruction: str, a: ir.Value, b: ir.Value) -> ir.Value:
        """Emit the binary floating-point `instruction`, such as "fadd"."""
        # Fused multiply-add is the only fast-math flag, so NaN and infinity keep their meaning.
        return getattr(self.builder, instruction)(a, b, flags=("contract",))

    def compare(self, symbol: str, a: ir.Value, b: ir.Value) -> ir.Value:
        """Emit the comparison `symbol`, such as "<", which is false where an operand is NaN."""
        return self.builder.fcmp_ordered(symbol, a, b)

    def logical_and(self, a: ir.Value, b: ir.Value) -> ir.Value:
        """Emit the conjunction of two masks."""
        return self.builder.and_(a, b)

    def splat(self, x: ir.Value) -> ir.Value:
        """Return `x`, since every scalar operand has been broadcast already."""
        return x

    def where(self, mask: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
        """Emit a selection of `a` where `mask` is true, and of `b` elsewhere."""
        return self.builder.select(mask, a, b)

    def maximum(self, a: ir.Value, b: ir.Value) -> ir.Value:
        """Emit the larger of `a` and `b`, which is `b` where either is NaN."""
        return self.where(self.compare(">", a, b), a, b)

    def minimum(self, a: ir.Value, b: ir.Value) -> ir.Value:
        """Emit the smaller of `a` and `b`, which is `b` where either is NaN."""
        return self.where(self.compare("<", a, b), a, b)

    def exponent(self, x: ir.Value) -> ir.Value:
        """Emit the unbiased exponent field of positive `x`, as a float."""
        builder, bits = self.builder, self.bits_type
        biased = builder.lshr(builder.bitcast(x, bits), bits(_MANTISSA_BITS))
        return builder.sitofp(builder.sub(biased, bits(_EXPONENT_BIAS)), self.lanes_type)

    def mantissa(self, x: ir.Value) -> ir.Value:
        """Emit `x` with its sign and exponent replaced by those of 1.0."""
        builder, bits = self.builder, self.bits_type
        fraction = builder.and_(builder.bitcast(x, bits), bits((1 << _MANTISSA_BITS) - 1))
        one = bits(_EXPONENT_BIAS << _MANTISSA_BITS)
        return builder.bitcast(builder.or_(fraction, one), self.lanes_type)

    def power_of_two(self, n: ir.Value) -> ir.Value:
        """Emit 2 ** n, by writing the integer-valued `n` into the exponent field."""
        builder, bits = self.builder, self.bits_type
        biased = builder.add(builder.fptosi(n, bits), bits(_EXPONENT_BIAS))
        return builder.bitcast(builder.shl(biased, bits(_MANTISSA_BITS)), self.lanes_type)

    @abstractmethod
    def broadcast_scalar(self, scalar: ir.Value) -> ir.Value:
        """Emit `Lanes` that all hold the float32 `scalar`."""

    @abstractmethod
    def get_lane_indices(self) -> ir.Value:
        """Emit each lane's index, as a float."""

    @abstractmethod
    def sqrt(self, x: ir.Value) -> ir.Value:
        """Emit the correctly rounded square root of each lane."""

    @abstractmethod
    def floor(self, x: ir.Value) -> ir.Value:
        """Emit each lane rounded down to an integer."""

    @abstractmethod
    def reduce_sum(self, x: ir.Value) -> ir.Value:
        """Emit the sum of the lanes."""

    @abstractmethod
    def reduce_max(self, x: ir.Value) -> ir.Value:
        """Emit the largest lane that is not NaN."""

    @abstractmethod
    def reduce_any(self, mask: ir.Value) -> ir.Value:
        """Emit whether `mask` is true in any lane."""

    @abstractmethod
    def view_rows(self, data: ir.Value) -> ir.Value:
        """Emit `Rows` that start at `data`, the float32 pointer of an array."""

    @abstractmethod
    def view_scratch(self, memory: ir.Value) -> ir.Value:
        """Emit `Rows` that start at `memory`, a stack allocation of `lanes_type` values."""

    @abstractmethod
    def get_row_address(self, rows: ir.Value, index: ir.Value) -> ir.Value:
        """Emit the pointer through which `rows[index]` is loaded and stored."""

    @abstractmethod
    def skip_rows(self, rows: ir.Value, row_count: ir.Value) -> ir.Value:
        """Emit `Rows` that start `row_count` rows after `rows`."""


def _make_emitter(context: BaseContext, builder: ir.IRBuilder) -> Emitter:
    """Return an emitter for the target that `context` compiles for."""
    return context.data_model_manager[_lanes].emitter(builder)


def _convert_to_lanes(
    context: BaseContext, builder: ir.IRBuilder, value: ir.Value, numba_type: types.Type
) -> ir.Value:
    """Cast a number to float32 and broadcast it. Return any other `value` unchanged."""
    if not isinstance(numba_type, types.Number):
        return value
    scalar = context.cast(builder, value, numba_type, types.float32)
    return _make_emitter(context, builder).broadcast_scalar(scalar)


def _make_lowering(method_name: str, *leading_arguments: str) -> Lowering:
    """Return a lowering that broadcasts scalar operands and calls the named `Emitter` method."""

    def lower(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        operands = [
            _convert_to_lanes(context, builder, value, numba_type)
            for value, numba_type in zip(values, signature.args, strict=True)
        ]
        return getattr(_make_emitter(context, builder), method_name)(*leading_arguments, *operands)

    return lower


def _register_operator(
    name: str, operand_type: types.Type, result_type: types.Type, lower: Lowering
) -> None:
    """Register `operator.{name}` for two operands of `operand_type`, or for one and a number."""

    def infer_type(left: types.Type, right: types.Type) -> types.Type | None:
        non_scalar_types = {side for side in (left, right) if not isinstance(side, types.Number)}
        return result_type if non_scalar_types == {operand_type} else None

    function = getattr(operator, name)
    vector = type(operand_type)
    type_callable(function)(lambda context: infer_type)
    for pair in ((vector, vector), (vector, types.Number), (types.Number, vector)):
        lower_builtin(function, *pair)(lower)


def _register_function(function: Callable[..., Any], result_type: types.Type) -> None:
    """Register a function of `lanes.py` that takes up to three operands."""

    def infer_type(first: object = None, second: object = None, third: object = None) -> types.Type:
        return result_type

    type_callable(function)(lambda context: infer_type)
    lower_builtin(function, types.VarArg(types.Any))(_make_lowering(function.__name__))


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _variant in (_name, f"i{_name}"):
        _register_operator(
            _variant, _lanes, _lanes, _make_lowering("apply_arithmetic", _instruction)
        )
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items():
    _register_operator(_name, _lanes, _mask, _make_lowering("compare", _symbol))
for _name in ("and_", "iand"):
    _register_operator(_name, _mask, _mask, _make_lowering("logical_and"))
_register_function(lanes.splat, _lanes)
_register_function(lanes.get_lane_indices, _lanes)
_register_function(lanes.where, _lanes)
_register_function(lanes.maximum, _lanes)
_register_function(lanes.minimum, _lanes)
_register_function(lanes.sqrt, _lanes)
_register_function(lanes.floor, _lanes)
_register_function(lanes.exponent, _lanes)
_register_function(lanes.mantissa, _lanes)
_register_function(lanes.power_of_two, _lanes)
_register_function(lanes.reduce_sum, types.float32)
_register_function(lanes.reduce_max, types.float32)
_register_function(lanes.reduce_any, types.boolean)


@type_callable(lanes.view_rows)
def _type_view_rows(context: object) -> Typer:
    """Type `view_rows`: a C-contiguous float32 array gives `Rows`."""
    return lambda array: _rows if (array.dtype, array.layout) == (types.float32, "C") else None


@lower_builtin(lanes.view_rows, types.Array)
def _lower_view_rows(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
) -> ir.Value:
    """Emit `view_rows`: `Rows` over the array's data pointer."""
    array = context.make_array(signature.args[0])(context, builder, values[0])
    return _make_emitter(context, builder).view_rows(array.data)


@type_callable(lanes.allocate_scratch)
@type_callable(lanes.allocate_frame_scratch)
def _type_scratch(context: object) -> Typer:
    """Type a scratch allocation: a literal integer `row_count` gives `Rows`."""
    return lambda row_count: _rows if isinstance(row_count, types.IntegerLiteral) else None


@lower_builtin(lanes.allocate_scratch, types.IntegerLiteral)
def _lower_scratch(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
) -> ir.Value:
    """Emit `allocate_scratch`: a stack allocation of `row_count` rows."""
    emitter = _make_emitter(context, builder)
    row_count = signature.args[0].literal_value
    return emitter.view_scratch(cgutils.alloca_once(builder, emitter.lanes_type, size=row_count))


@lower_builtin(lanes.allocate_frame_scratch, types.IntegerLiteral)
def _lower_frame_scratch(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
) -> ir.Value:
    """Emit a stack allocation of `row_count` times the target's `frame_fraction` rows."""
    emitter = _make_emitter(context, builder)
    row_count = math.ceil(signature.args[0].literal_value * emitter.frame_fraction)
    return emitter.view_scratch(cgutils.alloca_once(builder, emitter.lanes_type, size=row_count))


@type_callable(lanes.skip_rows)
def _type_skip_rows(context: object) -> Typer:
    return lambda source, row_count: _rows


@lower_builtin(lanes.skip_rows, RowsType, types.Integer)
def _lower_skip_rows(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
) -> ir.Value:
    return _make_emitter(context, builder).skip_rows(*values)


@type_callable(operator.getitem)
def _type_load(context: object) -> Typer:
    """Type `rows[index]`, which gives `Lanes`."""
    return lambda source, index: _lanes if source == _rows else None


@lower_builtin(operator.getitem, RowsType, types.Integer)
def _lower_load(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
) -> ir.Value:
    """Emit the load of `rows[index]`."""
    return builder.load(_make_emitter(context, builder).get_row_address(*values), align=4)


@type_callable(operator.setitem)
def _type_store(context: object) -> Typer:
    """Type `rows[index] = value`."""
    return lambda target, index, value: types.none if target == _rows else None


@lower_builtin(operator.setitem, RowsType, types.Integer, types.Any)
def _lower_store(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
) -> ir.Value:
    """Emit `rows[index] = value`, broadcasting a scalar `value` to every lane."""
    rows, index, value = values
    value = _convert_to_lanes(context, builder, value, signature.args[2])
    builder.store(value, _make_emitter(context, builder).get_row_address(rows, index), align=4)
    return context.get_dummy_value()
