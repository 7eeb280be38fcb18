"""A disposable disk cache of machine code, keyed by content.

An entry is written once, atomically, and has a checksum, so a concurrent or killed writer, a
corrupt file and any file system error all result in a cache miss.
"""

import contextlib
import hashlib
import os
import uuid
from pathlib import Path

lazy from platformdirs import user_cache_path

MAX_BYTES = 256 * 2**20
_EVICTIONS_PER_MAX_BYTES = 256  # the expected number of eviction passes per MAX_BYTES written
_SUFFIX = ".kernel"
_DIGEST_BYTES = 32


def get_cache_directory() -> Path:
    if override := os.environ.get("SYMDESCENT_CACHE"):
        return Path(os.path.expanduser(override))
    return user_cache_path("symdescent", appauthor=False)


def read_entry(key: str) -> bytes | None:
    path = get_cache_directory() / (key + _SUFFIX)
    try:
        with path.open("rb") as file:
            if not _is_owner_only_writable(os.fstat(file.fileno())):
                return None
            digest, content = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # eviction uses the modification time as the time of last use
    return content if digest == _compute_checksum(key, content) else None


def write_entry(key: str, content: bytes) -> None:
    directory, checksum = get_cache_directory(), _compute_checksum(key, content)
    temporary_path = directory / f"{uuid.uuid4().hex}.tmp{_SUFFIX}"
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(temporary_path, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(checksum + content)
        temporary_path.replace(directory / (key + _SUFFIX))
        # Listing a full cache is as slow as compiling a kernel, so only a random sample of writes evicts.
        if int.from_bytes(checksum[:4], "big") % (MAX_BYTES // _EVICTIONS_PER_MAX_BYTES + 1) < len(content):
            _evict_least_recently_used(directory)
    except OSError:
        with contextlib.suppress(OSError):
            temporary_path.unlink()


def _compute_checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _is_owner_only_writable(status: os.stat_result) -> bool:
    """Entries are executed, so one that another user could have written is not trusted."""
    return not hasattr(os, "geteuid") or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def _evict_least_recently_used(directory: Path) -> None:
    with os.scandir(directory) as listing:
        entries = [(entry.stat(), entry.path) for entry in listing if entry.name.endswith(_SUFFIX)]
    excess = sum(status.st_size for status, _ in entries) - MAX_BYTES
    for status, path in sorted(entries, key=lambda entry: entry[0].st_mtime):
        if excess <= 0:
            break
        os.unlink(path)
        excess -= status.st_size
