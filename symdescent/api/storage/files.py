"""`save_result` and `load_result`."""

import contextlib
import os
import secrets
import shutil
from pathlib import Path
from typing import IO, Any

from symdescent.api.storage import archive, records
from symdescent.errors import Error
lazy from symdescent.api.storage.migration import load_and_migrate_pickle

_PICKLE_PREFIXES = (b"\x80", b"csymdescent")  # protocols from 2 on, and those before


def save_result(result: object, path: str | os.PathLike[str]) -> Path:
    """Write any result, or a `Cost`, to one file with its data, and return the path.

    The write is atomic: if it fails, a file that was already at `path` is unchanged.

    >>> import symdescent as sd, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     sd.save_result(sd.minimize("(a - 3)^2"), f"{directory}/run.symdescent").name
    'run.symdescent'
    """
    document, path = records.encode_versioned_record(result), _convert_to_path(path)
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise Error(f"Cannot write {str(path)!r}: it is not a regular file. Give a file name.")
    temporary = target.with_name(f".symdescent-{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary)
            archive.write_archive(document, file)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:
        raise Error(f"Cannot write {str(path)!r}: {error.strerror or error}.") from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
    return path


def load_result(path: str | os.PathLike[str], *, allow_pickle: bool = False) -> Any:
    """Read a file that `save_result` wrote. Loading it runs no code from the file.

    `allow_pickle=True` also reads pickles, those of version 0.1.0 included. A pickle can run any code.

    >>> import symdescent as sd, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     sd.load_result(sd.save_result(sd.minimize("(a - 3)^2"), f"{directory}/run.symdescent")).params
    {'a': 3.0}
    """
    path = _convert_to_path(path)
    try:
        file = path.open("rb")
    except OSError as error:
        raise Error(f"Cannot read {str(path)!r}: {error.strerror}.") from error
    with file:
        try:
            return _read_archive_or_pickle(file, allow_pickle)
        except Error as error:
            raise Error(f"Cannot load {str(path)!r}. {error}") from error
        except Exception as error:  # ZIP, JSON, NPY, pickle and SymPy each raise their own types
            raise Error(
                f"{str(path)!r} is damaged, or is not a file of sd.save_result "
                f"({type(error).__name__}: {error}). Restore it from a copy, or save the result again."
            ) from error


def _read_archive_or_pickle(file: IO[bytes], allow_pickle: bool) -> object:
    is_pickle = file.read(16).startswith(_PICKLE_PREFIXES)
    file.seek(0)
    if not is_pickle:
        return records.decode_versioned_record(
            archive.read_archive(file, records.check_format_name_and_version)
        )
    if not allow_pickle:
        raise Error(
            "It is a pickle, and loading a pickle can run any code. If you trust its source, "
            "pass allow_pickle=True, and convert it with sd.save_result."
        )
    return load_and_migrate_pickle(file)


def _convert_to_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise Error(f"path must be a file name, not a value of type {type(path).__name__}.")
    return Path(path).expanduser()
