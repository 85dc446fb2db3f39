"""Builds the kernels that flyback writes in Triton. C++ knows it as TritonToolchain."""

import contextlib
import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flyback import _core, _triton
from flyback._core import ToolchainError, TritonBinary
from flyback._triton_toolchain.messages import Job, Setup, Source, dumps, loads
from flyback._triton_toolchain.pool import Pool, environment

_PACKAGE = Path(__file__).parents[1]


class Toolchain:
    def __init__(self) -> None:
        if not _triton.is_installed():
            raise ToolchainError(
                "the option codegen='triton' needs Triton, which is not installed: pip install triton, "
                "or leave the option out"
            )
        self.descriptor_api = _triton.descriptor_api()
        setup = Setup(_triton.identity(), (_PACKAGE / "triton" / "helpers.py").read_text(encoding="utf-8"))
        variables = environment()
        self._pool = Pool(setup, variables)
        own_code = [path.read_bytes() for path in sorted(_PACKAGE.glob("_triton*/*.py"))]
        tools = sorted(item for item in variables.items() if item[0].startswith("TRITON_"))
        self._identity = hashlib.sha256(repr([setup, own_code, tools]).encode()).hexdigest()

    def warm_up(self) -> None:
        """Returns at once. The first build is quicker for it."""
        self._pool.start()

    def build(self, sources: Sequence[Sequence[Any]], capability: int) -> list[tuple[TritonBinary, bool]]:
        """Takes the fields of each Source. Returns its binary, and whether that needed no build of its own."""
        jobs = [Job(Source(*fields), capability) for fields in sources]
        keys = [f"triton {self._identity} {job.describe()}" for job in jobs]
        found = {key: _core.load_from_cache(key) for key in dict.fromkeys(keys)}
        missing = {key: job for key, job in zip(keys, jobs, strict=True) if found[key] is None}

        def keep(key: str, binary: TritonBinary) -> None:
            found[key] = stored = dumps(binary)
            with contextlib.suppress(RuntimeError):  # the cache cannot be written
                _core.store_in_cache(key, stored)

        if missing:
            self._pool.build(missing, keep)
        return [(loads(found[key] or b""), missing.pop(key, None) is None) for key in keys]


@functools.cache
def toolchain() -> Toolchain:
    return Toolchain()
