"""An on-disk cache of compiled code.

numba's own cache tracks only the source file of the function itself, ignores a read-only
directory, and raises if a file is corrupt or cannot be written.
"""

import contextlib
import functools
import hashlib
import logging
import pickle
import sys
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import caching, compiler, serialize
from numba.misc.appdirs import AppDirs

from optuna_nrga._utils import atomic_write_path

_SOURCE_DIRECTORY = Path(__file__).parent
_SOURCE_BYTES = b"".join(map(Path.read_bytes, sorted(_SOURCE_DIRECTORY.glob("*.py"))))
_DIGEST_BYTES = 16


def _compute_digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:_DIGEST_BYTES]


@functools.cache
def _log_compilation_once() -> None:
    message = "optuna_nrga is compiling its solver. This takes a few seconds on the first run only."
    logging.getLogger(__package__).warning(message)


class CodeCache(caching.NullCache):
    """Loads a function from the first valid cache file, and saves it to the first writable one.

    A file holds the digest of the pickled code, followed by that code.
    """

    def __init__(self, function_name: str) -> None:
        self._function_name = function_name

    def _get_cache_paths(self, codegen: Any) -> list[Path]:
        toolchain = sys.version, numba.__version__, llvmlite.__version__, codegen.magic_tuple()
        cache_key = _compute_digest(_SOURCE_BYTES + repr(toolchain).encode()).hex()
        filename = f"{self._function_name}-{cache_key}.nbc"
        configured_directory = numba.config.CACHE_DIR  # type: ignore[attr-defined]
        primary_directory = configured_directory or _SOURCE_DIRECTORY / "__pycache__"
        user_directory = AppDirs("optuna_nrga", False).user_cache_dir
        return [Path(primary_directory, filename), Path(user_directory, filename)]

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        for path in self._get_cache_paths(context.codegen()):
            with contextlib.suppress(OSError):
                data = path.read_bytes()
                digest, code = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
                if digest == _compute_digest(code):
                    return compiler.CompileResult._rebuild(context, *pickle.loads(code))
        _log_compilation_once()
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        code = serialize.dumps(result._reduce())
        for path in self._get_cache_paths(result.codegen):
            with contextlib.suppress(OSError, ValueError):
                path.parent.mkdir(parents=True, exist_ok=True)
                with atomic_write_path(path) as temporary_path:
                    temporary_path.write_bytes(_compute_digest(code) + code)
                return
