"""Render the Jinja templates of the pages. Every value that goes into one is HTML-escaped."""

import math

import jinja2
from markupsafe import Markup


def render_template(template_name: str, **variables: object) -> str:
    """Return the HTML of the named file in `templates/`, filled in with `variables`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("petfit.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": _format_number,
        "thousands": "{:,}".format,
        "symbol": _format_symbol,
        "unit": format_unit,
    }
    return environment.get_template(template_name).render(variables)


def format_unit(unit: str) -> str:
    """Return an ASCII unit in typographic form, such as "mL/cm³", or "" for "unitless"."""
    return unit.replace("^3", "³").replace("unitless", "").replace("umol", "µmol")


def _format_number(value: float | None) -> str:
    """Return `value` to three significant figures, or "none" if it is missing."""
    return "none" if value is None or math.isnan(value) else f"{value:#.3g}".rstrip(".")


def _format_symbol(symbol: str) -> Markup:
    """Return a symbol such as "V_D" as HTML with a subscript."""
    base, _, subscript = symbol.partition("_")
    return Markup("{}<sub>{}</sub>").format(base, subscript)
