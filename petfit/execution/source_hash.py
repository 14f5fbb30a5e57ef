"""Hashes of petfit's source code, which identify it more exactly than its version number does.

They ignore comments, docstrings and line breaks, so rewording those invalidates no cache.
"""

import hashlib
import io
import tokenize
from collections.abc import Iterable
from functools import cache
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parents[1]

_STATEMENT_BOUNDARY_TOKENS = {tokenize.NEWLINE, tokenize.INDENT, tokenize.DEDENT}
_IGNORED_TOKENS = {tokenize.COMMENT, tokenize.NL}


def hash_source_files(paths: Iterable[Path], root: Path = PACKAGE_DIRECTORY) -> str:
    """Return the hexadecimal SHA-256 of the Python files' statements and paths relative to `root`.

    The order of `paths` does not matter.
    """
    paths_by_name = {path.relative_to(root, walk_up=True).as_posix(): path for path in paths}
    source = "".join(
        f"{name}\n{_read_statements(path)}" for name, path in sorted(paths_by_name.items())
    )
    return hashlib.sha256(source.encode()).hexdigest()


@cache
def hash_package() -> str:
    """Return the hexadecimal SHA-256 of all of petfit's Python source."""
    return hash_source_files(PACKAGE_DIRECTORY.rglob("*.py"))


@cache
def _read_statements(path: Path) -> str:
    """Return the file's statements and indentation changes, one to a line, without docstrings."""
    lines: list[str] = []
    statement: list[tokenize.TokenInfo] = []
    for token in tokenize.generate_tokens(io.StringIO(path.read_text("utf-8")).readline):
        if token.type in _STATEMENT_BOUNDARY_TOKENS:
            if not _is_docstring(statement):
                lines.append(f"{token.type}:{' '.join(part.string for part in statement)}")
            statement = []
        elif token.type not in _IGNORED_TOKENS:
            statement.append(token)
    return "\n".join(lines)


def _is_docstring(statement: list[tokenize.TokenInfo]) -> bool:
    """Return whether `statement` consists only of string literals, wherever it is in the file."""
    return bool(statement) and all(token.type == tokenize.STRING for token in statement)
