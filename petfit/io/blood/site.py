"""Detect from a name or a description that blood was sampled from a vein."""

import re

from petfit.io.headers import split_words

# A subject's label describes nothing, and the tracer is injected into a vein in any study.
_IRRELEVANT_PHRASE = re.compile(
    r"sub-[^\W_]+|(inject|infus|administ)\w*[^.,;]*?\b(in|into|via|through)\b[^.,;]*?(vein|venous)",
    re.IGNORECASE,
)
_VENOUS_WORD = re.compile(r"(?<!intra)venous|^veins?(blood|plasma)?$")
_ARTERIAL_WORD = re.compile(r"arter(y|ies|ial)$")


def is_venous(text: str) -> bool:
    """Return whether `text` mentions a vein and no artery.

    "Arterial, calibrated with venous samples" is therefore not venous.
    """
    words = split_words(_IRRELEVANT_PHRASE.sub(" ", text))
    return any(map(_VENOUS_WORD.search, words)) and not any(map(_ARTERIAL_WORD.search, words))
