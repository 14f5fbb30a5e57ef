"""The cache key of a job, which holds everything that its results depend on, and key comparison.

A key holds no path, so inputs and results can be moved or renamed without becoming stale.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct, field

from petfit import __version__
from petfit.storage.software import CODE_COMPONENT, get_software_versions

_NO_CACHE_KEY_REASON = "an earlier petfit made them"
# A setting whose JSON is longer, such as a prior, is stored as a hash.
_MAX_SETTING_CHARACTERS = 60
_HASH_PREFIX = "sha256:"


class CacheKey(Struct, frozen=True):
    """The software, settings and inputs that determine a job's results."""

    software: dict[str, str]  # from `get_software_versions`
    settings: dict[str, str]  # from `encode_settings`
    input_hashes: dict[str, str] = field(default={}, name="inputs")  # SHA-256, by the file's role
    # A hash of how the files were interpreted, which their names can change.
    interpretation_hash: str = field(default="", name="reading")
    version: str = __version__  # only for messages: `software` has the hash of the code

    @property
    def fingerprint(self) -> str:
        """One hash of the whole key. Results are up to date only if it is unchanged."""
        return hash_json(
            [self.software, self.settings, self.input_hashes, self.interpretation_hash]
        )


class SoftwareChange(NamedTuple):
    """A component of the software that differs from the one that saved some results."""

    component: str  # a key of `get_software_versions`
    old_version: str
    new_version: str

    def describe(self) -> str:
        """Return the change as a clause."""
        if self.component != CODE_COMPONENT:
            return f"{self.component} was {self.old_version} and is now {self.new_version}"
        if self.old_version != self.new_version:
            return f"petfit was {self.old_version} and is now {self.new_version}"
        return f"{CODE_COMPONENT} has changed, though its version is still {self.new_version}"


class InputChange(NamedTuple):
    """An input file that differs from the one that had its role when some results were saved."""

    # "reassigned" means that the same files are read, but in other roles.
    kind: Literal["modified", "added", "removed", "reassigned"]
    role: str
    path: str | None  # None if no file has the role now


def hash_json(content: object) -> str:
    """Return the SHA-256 of `content` as JSON with sorted keys."""
    text = json.dumps(msgspec.to_builtins(content), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def encode_settings(*records: Struct | Mapping[str, object]) -> dict[str, str]:
    """Return the JSON text of each field of `records`, by key. A long text becomes a hash."""
    encoded = {}
    for record in records:
        for key, value in msgspec.to_builtins(record).items():
            text = json.dumps(value, sort_keys=True)
            is_short = len(text) <= _MAX_SETTING_CHARACTERS
            encoded[key] = text if is_short else _HASH_PREFIX + hash_json(text)
    return encoded


def describe_differences(
    old: CacheKey | None, new: CacheKey, input_paths: Mapping[str, str]
) -> list[str]:
    """Return one clause for each difference between two cache keys.

    Args:
        old: The key of the saved results, or None if they were saved without one.
        new: The key of the current job.
        input_paths: The path of each of the current job's inputs, by role.
    """
    if old is None:
        return [_NO_CACHE_KEY_REASON]
    input_changes = find_input_changes(old.input_hashes, new.input_hashes, input_paths)
    differences = [
        *describe_input_changes(input_changes),
        *_describe_setting_changes(old.settings, new.settings),
        *(change.describe() for change in find_software_changes(old, new.software)),
    ]
    if not differences and old.interpretation_hash != new.interpretation_hash:
        return [
            "the same files are now interpreted differently, as their names or locations have "
            "changed"
        ]
    return differences


def find_software_changes(old: CacheKey, versions: Mapping[str, str]) -> list[SoftwareChange]:
    """Return the components of `versions` that have another version in the key `old`."""
    changes = []
    for component, new_version in versions.items():
        old_version = old.software.get(component, new_version)
        if old_version == new_version:
            continue
        if component == CODE_COMPONENT:
            # The hashes would mean nothing to a user.
            changes.append(SoftwareChange(component, old.version, __version__))
        else:
            changes.append(SoftwareChange(component, old_version, new_version))
    return changes


def describe_software_changes(old: CacheKey | None) -> list[str]:
    """Return one clause for each difference between a saved fit's software and the running one.

    `old` is None for results that were saved without a cache key.
    """
    if old is None:
        return [_NO_CACHE_KEY_REASON]
    return [change.describe() for change in find_software_changes(old, get_software_versions())]


def find_input_changes(
    old_hashes: Mapping[str, str], new_hashes: Mapping[str, str], input_paths: Mapping[str, str]
) -> list[InputChange]:
    """Compare two sets of input files by content. All three mappings are keyed by role.

    `input_paths` locates the files of `new_hashes`. Files that only changed roles are reported if
    there is no other change.
    """
    changed_roles = [role for role in new_hashes if old_hashes.get(role) != new_hashes[role]]
    new_content_roles = [
        role for role in changed_roles if new_hashes[role] not in old_hashes.values()
    ]
    changes = [
        InputChange("modified" if role in old_hashes else "added", role, input_paths[role])
        for role in new_content_roles
    ]
    changes += [
        InputChange("removed", role, None)
        for role, sha256 in old_hashes.items()
        if sha256 not in new_hashes.values() and role not in new_content_roles
    ]
    if changes:
        return changes
    vacant_roles = [role for role in old_hashes if role not in new_hashes]
    return [
        *(InputChange("reassigned", role, input_paths[role]) for role in changed_roles),
        *(InputChange("reassigned", role, None) for role in vacant_roles),
    ]


def describe_input_changes(changes: Iterable[InputChange]) -> list[str]:
    """Return one clause for each of `changes`, except that reassignments share one clause."""
    clauses = []
    reassignments = []
    for kind, role, path in changes:
        match kind:
            case "modified":
                clauses.append(f"{path} ({role}) has changed")
            case "added":
                clauses.append(f"{path} ({role}) is a new input")
            case "removed":
                clauses.append(f"an input ({role}) is no longer read")
            case "reassigned":
                reassignments.append(f"{path or 'no file'} is now {role}")
    if reassignments:
        clauses.append(f"files have changed roles ({', '.join(reassignments)})")
    return clauses


def _describe_setting_changes(old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[str]:
    """Yield a clause for each setting that both keys have, with different values.

    A setting that only one key has implies different code, which is reported separately.
    """
    for key, new_value in new.items():
        old_value = old.get(key, new_value)
        if old_value == new_value:
            continue
        if old_value.startswith(_HASH_PREFIX) or new_value.startswith(_HASH_PREFIX):
            yield f"the setting {key} has changed"
        else:
            yield f"the setting {key} was {old_value} and is now {new_value}"
