"""Bayesian V_D, model-order and probability maps from dynamic PET."""

from typing import TYPE_CHECKING, Any

from petfit.errors import InputError

if TYPE_CHECKING:
    from petfit.api import fit

__version__ = "0.3.0"
__all__ = ["InputError", "__version__", "fit"]


def __getattr__(name: str) -> Any:
    # numba takes a second to import, which `petfit --help` should not pay.
    if name == "fit":
        from petfit.api import fit

        return fit
    raise AttributeError(f"module 'petfit' has no attribute {name!r}")
