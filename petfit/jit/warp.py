"""Lanes on a CUDA GPU: sixteen threads of one warp, each of which holds one value.

All sixteen run a kernel's scalar code too, on the same structs and with the same results. A barrier
on each side of every store keeps a thread that is ahead from changing what another has yet to read.
"""

from collections.abc import Callable, Sequence
from typing import Any, override

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.cuda.core import ir as numba_ir
from numba.cuda.core.rewrites import Rewrite, register_rewrite
from numba.cuda.extending import intrinsic, register_model

from petfit.jit.lanes import GPU_FRAME_FRACTION, LANES
from petfit.jit.lowering import FLOAT, INTEGER, Emitter, Lowering, RowsType

# numba-cuda 0.30 looks up this alias, which NumPy 2.5 dropped, when it first compiles.
vars(np).setdefault("row_stack", np.vstack)

_MEMBER_MASK = INTEGER(2**LANES - 1)  # the threads of the warp that take part
_STRIDE_TYPE = ir.IntType(64)
_STORE_STATEMENTS = (numba_ir.SetAttr, numba_ir.SetItem, numba_ir.StaticSetItem)


class Warp(Emitter):
    """The emitter for CUDA GPUs, on which `Lanes` is one scalar in each thread."""

    lanes_type = FLOAT
    bits_type = INTEGER
    mask_type = ir.IntType(1)
    # The address of this thread's value in the first row, and the stride between rows. Scratch
    # memory is private to a thread, so its stride is 1.
    rows_type = ir.LiteralStructType([FLOAT.as_pointer(), _STRIDE_TYPE])
    frame_fraction = GPU_FRAME_FRACTION

    @override
    def broadcast_scalar(self, scalar: ir.Value) -> ir.Value:
        return scalar

    @override
    def get_lane_indices(self) -> ir.Value:
        return self.builder.sitofp(self._read_thread_index(), FLOAT)

    @override
    def sqrt(self, x: ir.Value) -> ir.Value:
        return self.call_intrinsic("nvvm.sqrt.rn.f", FLOAT, x)

    @override
    def floor(self, x: ir.Value) -> ir.Value:
        return self.call_intrinsic("nvvm.floor.f", FLOAT, x)

    @override
    def reduce_sum(self, x: ir.Value) -> ir.Value:
        # Fusing the first sum with a product would round each thread's result differently.
        return self._reduce(x, lambda a, b: self.call_intrinsic("nvvm.add.rn.f", FLOAT, a, b))

    @override
    def reduce_max(self, x: ir.Value) -> ir.Value:
        return self._reduce(x, lambda a, b: self.call_intrinsic("nvvm.fmax.f", FLOAT, a, b))

    @override
    def reduce_any(self, mask: ir.Value) -> ir.Value:
        any_mode = INTEGER(1)
        result_type = ir.LiteralStructType([INTEGER, self.mask_type])
        votes = self.call_intrinsic("nvvm.vote.sync", result_type, _MEMBER_MASK, any_mode, mask)
        return self.builder.extract_value(votes, 1)

    @override
    def view_rows(self, data: ir.Value) -> ir.Value:
        return self._make_rows(self.builder.gep(data, [self._read_thread_index()]), LANES)

    @override
    def view_scratch(self, memory: ir.Value) -> ir.Value:
        return self._make_rows(memory, 1)

    @override
    def get_row_address(self, rows: ir.Value, index: ir.Value) -> ir.Value:
        base_address = self.builder.extract_value(rows, 0)
        stride = self.builder.extract_value(rows, 1)
        return self.builder.gep(base_address, [self.builder.mul(index, stride)])

    @override
    def skip_rows(self, rows: ir.Value, row_count: ir.Value) -> ir.Value:
        return self.builder.insert_value(rows, self.get_row_address(rows, row_count), 0)

    def is_shared(self, rows: ir.Value) -> ir.Value:
        """Emit whether other threads can read `rows`, which is so unless they are scratch."""
        return self.builder.icmp_signed("!=", self.builder.extract_value(rows, 1), _STRIDE_TYPE(1))

    def emit_barrier(self) -> None:
        """Emit a barrier at which the sixteen threads wait for one another."""
        self.call_intrinsic("nvvm.bar.warp.sync", ir.VoidType(), _MEMBER_MASK)

    def _read_thread_index(self) -> ir.Value:
        """Emit a read of CUDA's threadIdx.x."""
        return self.call_intrinsic("nvvm.read.ptx.sreg.tid.x", INTEGER)

    def _make_rows(self, base_address: ir.Value, stride: int) -> ir.Value:
        """Emit `Rows` from the pointer `base_address` and the constant `stride` between rows."""
        return self.builder.insert_value(self.rows_type([None, stride]), base_address, 0)

    def _reduce(self, x: ir.Value, combine: Callable[[ir.Value, ir.Value], ir.Value]) -> ir.Value:
        """Emit a butterfly reduction, after which every thread holds the same bits."""
        butterfly_mode = INTEGER(3)
        result_type = ir.LiteralStructType([INTEGER, self.mask_type])
        for step in range(LANES.bit_length() - 1):
            operands = self.builder.bitcast(x, INTEGER), INTEGER(1 << step), INTEGER(31)
            shuffled = self.call_intrinsic(
                "nvvm.shfl.sync.i32", result_type, _MEMBER_MASK, butterfly_mode, *operands
            )
            x = combine(x, self.builder.bitcast(self.builder.extract_value(shuffled, 0), FLOAT))
        return x


Warp.install(register_model)


@intrinsic
def _fence(typing_context: object, target: types.Type) -> tuple[Signature, Lowering]:
    """Synchronise the threads next to a store to `target`, unless `target` is scratch."""

    def lower(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        warp = Warp(builder)
        is_rows = isinstance(target, RowsType)
        with builder.if_then(warp.is_shared(values[0]) if is_rows else warp.mask_type(1)):
            warp.emit_barrier()
        return context.get_dummy_value()

    return types.none(target), lower


@register_rewrite("before-inference")
class _FenceStores(Rewrite):
    """A numba rewrite that calls `_fence` before and after every store in petfit's kernels."""

    def __init__(self, state: Any) -> None:
        """Record whether the function in numba's compiler `state` is defined in petfit."""
        self._is_petfit_kernel = state.func_id.modname.startswith("petfit.")
        self._fenced_blocks: list[numba_ir.Block] = []

    def match(
        self, function_ir: object, block: numba_ir.Block, type_map: object, call_types: object
    ) -> bool:
        """Return whether `block` still needs its fences, and keep it for `apply`."""
        self._block = block
        return self._is_petfit_kernel and not any(block is fenced for fenced in self._fenced_blocks)

    def apply(self) -> numba_ir.Block:
        """Return a copy of the matched block with a fence on each side of every store."""
        block = numba_ir.Block(self._block.scope, self._block.loc)
        for statement in self._block.body:
            if isinstance(statement, _STORE_STATEMENTS):
                block.body += self._make_fence_call(statement)
                block.body.append(statement)
                block.body += self._make_fence_call(statement)
            else:
                block.body.append(statement)
        self._fenced_blocks.append(block)
        return block

    def _make_fence_call(self, store: numba_ir.Stmt) -> list[numba_ir.Assign]:
        """Return the statements that call `_fence` on the target of `store`."""
        function = self._block.scope.redefine("$fence", store.loc)
        result = self._block.scope.redefine("$fence", store.loc)
        call = numba_ir.Expr.call(function, [store.target], (), store.loc)
        return [
            numba_ir.Assign(numba_ir.Global("fence", _fence, store.loc), function, store.loc),
            numba_ir.Assign(call, result, store.loc),
        ]
