"""An output directory in which results appear completely or not at all, and no other file changes.

A record file lists the outputs and the cache key of the job that wrote them. A hidden work
directory holds the lock, the checkpoint and the files being written, so a job that fails or is
killed leaves the previous results intact.
"""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import filelock
import msgspec
from msgspec import structs

from petfit.errors import OutputDirectoryError
from petfit.execution import locks
from petfit.storage.cache_key import CacheKey, describe_differences
from petfit.storage.files import hash_file, sync_file
from petfit.storage.manifest import Manifest, has_maps, read_manifest

# Maps an output's name to the temporary path that it is to be written to.
type StagingPathGetter = Callable[[str], Path]


@dataclass(frozen=True)
class OutputDirectory[T: Manifest]:
    """The destination of one job's results, whose record is a `T`.

    A job calls `find_up_to_date_record` first. If there is none, it writes its outputs inside
    `with directory.lock() as lease, directory.publish(record, lease) as get_staging_path`.
    """

    path: Path
    record_name: str
    record_type: type[T]
    output_names: Sequence[str]
    cache_key: CacheKey
    input_paths: Mapping[str, str] = field(default_factory=dict)  # the files the job reads, by role

    @property
    def checkpoint_directory(self) -> Path:
        """The directory for partial results that a rerun of this job can resume from."""
        return self._work_directory / f"job-{self.cache_key.fingerprint[:24]}"

    @property
    def _record_path(self) -> Path:
        return self.path / self.record_name

    @property
    def _work_directory(self) -> Path:
        """The hidden subdirectory for this record's lock, staged outputs and checkpoints."""
        return self.path / f".{Path(self.record_name).stem}.petfit"

    @property
    def _checkpoint_key_path(self) -> Path:
        """The file with the cache key of the job that left a checkpoint."""
        return self._work_directory / "recipe.json"

    @cached_property
    def _resolved_input_paths(self) -> set[Path]:
        return {Path(path).resolve() for path in self.input_paths.values()}

    def read_record(self) -> T | None:
        """Return the record of the job that last wrote here, whatever its cache key, or None."""
        return read_manifest(self._record_path, self.record_type)

    def find_conflicts(self, record: Manifest) -> list[str]:
        """Return a phrase for each reason not to replace the saved results that `record` lists.

        The reasons are a different cache key, and files that were modified since they were saved.
        """
        conflicts = []
        if record.fingerprint != self.cache_key.fingerprint:
            differences = self._describe_differences(record.cache_key)
            conflicts.append(
                f"stale results from other inputs or settings, or other software: {differences}"
            )
        if modified_names := record.find_modified_files(self._record_path):
            conflicts.append(f"results that were edited or corrupt: {', '.join(modified_names)}")
        return conflicts

    def find_up_to_date_record(self, overwrite: bool) -> T | None:
        """Return the record if this job's results are already saved, or None if it must run.

        With `overwrite` the job always runs, and may replace any results of petfit's.

        Raises:
            OutputDirectoryError: The job must run, but cannot write here without losing data.
        """
        manifest = self._read_manifest()
        conflicts = []
        if manifest and not overwrite:
            conflicts = self.find_conflicts(manifest)
            has_all_outputs = manifest.complete and not manifest.find_missing_outputs(self.path)
            if has_all_outputs and not conflicts and (record := self.read_record()):
                return record
        self._validate_writable(manifest)
        if not overwrite and (conflicts := conflicts or self._find_checkpoint_conflicts()):
            raise OutputDirectoryError(
                f"{self.path}: holds {'. It also holds '.join(conflicts)}. Give --overwrite to "
                "replace that, or choose another directory."
            )
        return None

    @contextmanager
    def lock(self) -> Iterator[filelock.SoftFileLease]:
        """Lock the directory against other jobs, and yield the lease.

        Temporary files are removed on exit. A checkpoint is kept.

        Raises:
            OutputDirectoryError: Another job holds the lock.
        """
        try:
            acquired_lease = locks.acquire_lock(self._work_directory / "lease")
        except filelock.Timeout, FileNotFoundError:  # a job that ends removes the work directory
            raise OutputDirectoryError(
                f"{self.path}: another petfit job is writing here. Wait, or choose another "
                "directory."
            ) from None
        try:
            with acquired_lease as lease:
                try:
                    yield lease
                finally:
                    if lease.is_lock_held_by_us:
                        self._remove_temporary_files()
        finally:
            with suppress(OSError):
                self._work_directory.rmdir()

    def prepare_checkpoint(self) -> None:
        """Delete other jobs' checkpoints, and store this job's cache key. The lock must be held."""
        self.discard_checkpoints(keep=self.checkpoint_directory)
        self._checkpoint_key_path.write_bytes(msgspec.json.encode(self.cache_key))

    def discard_checkpoints(self, keep: Path | None = None) -> None:
        """Delete every checkpoint directory except `keep`."""
        for directory in set(self._work_directory.glob("job-*")) - {keep}:
            shutil.rmtree(directory, ignore_errors=True)

    @contextmanager
    def publish(self, record: T, lease: filelock.SoftFileLease) -> Iterator[StagingPathGetter]:
        """Collect the job's outputs, and replace the previous results with them on exit.

        Args:
            record: The job's record. Its `Manifest` fields are filled in on exit.
            lease: The lease from `lock`.

        Yields:
            A function that returns the temporary path to write each of `output_names` to.
        """
        self._validate_lease(lease)
        yield self._get_staging_path
        staging_paths = [self._get_staging_path(name) for name in self.output_names]
        record.cache_key = self.cache_key
        record.fingerprint = self.cache_key.fingerprint
        record.outputs = list(self.output_names)
        record.output_bytes = [sync_file(path) for path in staging_paths]
        record.output_sha256 = [hash_file(path) for path in staging_paths]
        self._validate_lease(lease)
        self._commit_outputs(record)
        self.discard_checkpoints()

    def _read_manifest(self) -> Manifest | None:
        """Read the record as a plain manifest, which works for the record of any command."""
        return read_manifest(self._record_path, Manifest)

    def _get_staging_path(self, name: str) -> Path:
        """Return the temporary path to which the output `name` is written until it is published."""
        return self._work_directory / f"{name}.part"

    def _is_input(self, name: str) -> bool:
        """Return whether the file `name` in this directory is one of the job's input files."""
        return (self.path / name).resolve() in self._resolved_input_paths

    def _describe_differences(self, old_key: CacheKey | None) -> str:
        """Return the differences between `old_key` and this job's cache key, joined by "; "."""
        return "; ".join(describe_differences(old_key, self.cache_key, self.input_paths))

    def _remove_temporary_files(self) -> None:
        """Delete staged outputs, and the checkpoint key if no checkpoint remains.

        Any OSError is ignored.
        """
        with suppress(OSError):
            for path in self._work_directory.glob("*.part"):
                path.unlink()
            if not any(self._work_directory.glob("job-*")):
                self._checkpoint_key_path.unlink()

    def _find_checkpoint_conflicts(self) -> list[str]:
        """Return a phrase for the checkpoint of a job with another cache key, if there is one."""
        checkpoint_files = self._work_directory.glob("job-*/*")
        if all(path.parent == self.checkpoint_directory for path in checkpoint_files):
            return []
        try:
            old_key = msgspec.json.decode(self._checkpoint_key_path.read_bytes(), type=CacheKey)
        except OSError, msgspec.DecodeError:
            old_key = None
        differences = self._describe_differences(old_key)
        return [
            f"an unfinished run with other inputs or settings, or other software: {differences}"
        ]

    def _validate_lease(self, lease: filelock.SoftFileLease) -> None:
        """Raise OutputDirectoryError if this job no longer holds `lease`."""
        if not lease.is_lock_held_by_us:
            raise OutputDirectoryError(
                f"{self.path}: this job lost its lock, because the lease {lease.lock_file} expired "
                f"(timeout {locks.LEASE_SECONDS:g} s) or was deleted, so no results were written. "
                "Run it again when no other job writes here."
            )

    def _validate_writable(self, manifest: Manifest | None) -> None:
        """Raise if writing would fail, or would replace a file that not even --overwrite may."""
        lineage = (self.path, *self.path.absolute().parents)
        nearest_existing = next(path for path in lineage if os.path.lexists(path))
        if not (nearest_existing.is_dir() and os.access(nearest_existing, os.W_OK | os.X_OK)):
            raise OutputDirectoryError(
                f"{nearest_existing}: is not a writable directory. Choose another."
            )
        recorded_names = {self.record_name, *manifest.outputs} if manifest else set()
        self._validate_replaceable(recorded_names)
        if (
            manifest
            and manifest.outputs
            and has_maps(recorded_names) != has_maps(self.output_names)
        ):
            raise OutputDirectoryError(
                f"{self.path}: holds the results of another petfit command. Choose another "
                "directory."
            )

    def _validate_replaceable(self, recorded_names: set[str]) -> None:
        """Raise if the job would replace an input, or a file that is not in `recorded_names`."""
        listed_names = {path.name for path in self.path.glob("*")}
        # On a case-insensitive file system, a recorded file also exists under unlisted spellings.
        casefolded_names = {name.casefold() for name in recorded_names & listed_names}
        for name in (self.record_name, *self.output_names):
            is_case_alias = name not in listed_names and name.casefold() in casefolded_names
            is_recorded = name in recorded_names or is_case_alias
            if not is_recorded and os.path.lexists(self.path / name):
                raise OutputDirectoryError(
                    f"{self.path / name}: exists, and petfit has no record of writing it. "
                    "Move it, or choose another directory."
                )
            if self._is_input(name):
                raise OutputDirectoryError(
                    f"{self.path / name}: is an input of this run, which would also replace it. "
                    "Copy it to another name, and give that."
                )

    def _commit_outputs(self, record: Manifest) -> None:
        """Replace the previous outputs and record with the staged ones.

        All writes precede the first rename. A job that is killed between renames leaves an interim
        record, which is marked incomplete and lists both the old and the new outputs.
        """
        previous = self._read_manifest()
        previous_names = previous.outputs if previous else []
        interim = structs.replace(
            record, complete=False, outputs=sorted({*previous_names, *self.output_names})
        )
        interim_path = self._stage_record("interim", interim)
        final_path = self._stage_record("final", record)
        interim_path.replace(self._record_path)
        for name in previous_names:
            # An earlier run's mask may be this run's input.
            if not self._is_input(name):
                (self.path / name).unlink(missing_ok=True)
        for name in self.output_names:
            self._get_staging_path(name).replace(self.path / name)
        final_path.replace(self._record_path)

    def _stage_record(self, name: str, record: Manifest) -> Path:
        """Write `record` to the staging path for `name`, and return that path."""
        path = self._get_staging_path(name)
        path.write_bytes(record.encode_with_checksum())
        sync_file(path)
        return path
