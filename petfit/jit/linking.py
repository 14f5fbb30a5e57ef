"""Compile an entry point and its kernels as one program.

numba optimises and assembles every function together with all that it calls, so a kernel ten calls
deep is compiled ten times. Python never calls a kernel's machine code, so that work is deferred to
the entry point. If numba renames the methods overridden here, compilation only becomes slower.
"""

from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _LinkOnlyLibrary(JITCodeLibrary):
    """A code library that keeps its LLVM IR for linking, and is not optimised or assembled."""

    def _optimize_final_module(self) -> None:
        """Skip numba's optimisation step: keep the IR for linking, and emit no machine code."""
        self._set_linkage("linkonce_odr")
        self._shared_module = self._final_module.clone()
        self._set_linkage("available_externally")  # LLVM emits no machine code for this linkage

    def _set_linkage(self, linkage: str) -> None:
        """Set the LLVM linkage of every function that this library defines."""
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = linkage


class LinkOnlyCompiler(Compiler):
    """A numba compiler whose output can only be linked into a compiled caller."""

    def define_pipelines(self) -> Any:
        """Return numba's default pipelines, set to write into a link-only library."""
        name = self.state.func_id.func_qualname
        self.state.library = _LinkOnlyLibrary(self.state.targetctx.codegen(), name)
        return super().define_pipelines()
