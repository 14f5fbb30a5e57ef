"""Lanes on a CPU. They are an LLVM vector, so kernels are vectorised on any instruction set."""

from typing import override

from llvmlite import binding, ir

from petfit.jit.lanes import LANES
from petfit.jit.lowering import FLOAT, INTEGER, Emitter

_INTRINSIC_SUFFIX = f"v{LANES}f32"
# Independent sums that a loop should advance together. A single sum is limited by the latency of
# each addition. This many keep the multipliers busy, and still fit in the registers.
ACCUMULATOR_COUNT = 8 if binding.get_host_cpu_features().get("avx512f") else 4


class Vector(Emitter):
    """The emitter for CPUs, on which `Lanes` is one LLVM vector and `Rows` a pointer to them."""

    lanes_type = ir.VectorType(FLOAT, LANES)
    bits_type = ir.VectorType(INTEGER, LANES)
    mask_type = ir.VectorType(ir.IntType(1), LANES)
    rows_type = lanes_type.as_pointer()

    @override
    def broadcast_scalar(self, scalar: ir.Value) -> ir.Value:
        vector = self.builder.insert_element(self.lanes_type(ir.Undefined), scalar, INTEGER(0))
        return self.builder.shuffle_vector(vector, vector, self.bits_type([0] * LANES))

    @override
    def get_lane_indices(self) -> ir.Value:
        return self.lanes_type([float(lane) for lane in range(LANES)])

    @override
    def sqrt(self, x: ir.Value) -> ir.Value:
        return self.call_intrinsic(f"sqrt.{_INTRINSIC_SUFFIX}", self.lanes_type, x)

    @override
    def floor(self, x: ir.Value) -> ir.Value:
        return self.call_intrinsic(f"floor.{_INTRINSIC_SUFFIX}", self.lanes_type, x)

    @override
    def reduce_sum(self, x: ir.Value) -> ir.Value:
        name = f"vector.reduce.fadd.{_INTRINSIC_SUFFIX}"
        return self.call_intrinsic(name, FLOAT, FLOAT(0), x, fastmath=("reassoc",))

    @override
    def reduce_max(self, x: ir.Value) -> ir.Value:
        return self.call_intrinsic(f"vector.reduce.fmax.{_INTRINSIC_SUFFIX}", FLOAT, x)

    @override
    def reduce_any(self, mask: ir.Value) -> ir.Value:
        packed_type = ir.IntType(LANES)
        packed_mask = self.builder.bitcast(mask, packed_type)
        return self.builder.icmp_unsigned("!=", packed_mask, packed_type(0))

    @override
    def view_rows(self, data: ir.Value) -> ir.Value:
        return self.builder.bitcast(data, self.rows_type)

    @override
    def view_scratch(self, memory: ir.Value) -> ir.Value:
        return memory

    @override
    def get_row_address(self, rows: ir.Value, index: ir.Value) -> ir.Value:
        return self.builder.gep(rows, [index])

    @override
    def skip_rows(self, rows: ir.Value, row_count: ir.Value) -> ir.Value:
        return self.get_row_address(rows, row_count)
