"""The memory that is available to this process."""

import multiprocessing
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil


class _CgroupLayout(NamedTuple):
    """The files of the memory controller in one version of Linux control groups.

    Attributes:
        page_cache_keys: The entries of memory.stat for the page cache, which is reclaimable.
    """

    mount_point: str
    limit_files: tuple[str, ...]
    usage_file: str
    page_cache_keys: tuple[str, ...]


_CGROUP_V1 = _CgroupLayout(
    mount_point="sys/fs/cgroup/memory",
    limit_files=("memory.limit_in_bytes",),
    usage_file="memory.usage_in_bytes",
    page_cache_keys=("total_active_file", "total_inactive_file"),
)
_CGROUP_V2 = _CgroupLayout(
    mount_point="sys/fs/cgroup",
    limit_files=("memory.max", "memory.high"),
    usage_file="memory.current",
    page_cache_keys=("active_file", "inactive_file"),
)


def get_default_memory_limit() -> int:
    """Return half of the available bytes, divided equally among the workers of a process pool."""
    is_worker = multiprocessing.current_process().name != "MainProcess"
    parent = psutil.Process().parent() if is_worker else None
    worker_count = max(len(parent.children()), 1) if parent else 1
    return get_available_bytes() // 2 // worker_count


def get_available_bytes(root: Path = Path("/")) -> int:
    """Return the bytes that this process can still allocate, within its control groups' limits."""
    available_bytes: int = psutil.virtual_memory().available
    for directory, layout in _iterate_memory_cgroups(root):
        for limit_file in layout.limit_files:
            limit = _read_text_or_empty(directory / limit_file)
            if limit.isdigit():
                remaining_bytes = int(limit) - _read_used_bytes(directory, layout)
                available_bytes = min(available_bytes, remaining_bytes)
    return max(available_bytes, 0)


def _iterate_memory_cgroups(root: Path) -> Iterator[tuple[Path, _CgroupLayout]]:
    """Yield the directory and the layout of each control group that can limit this process."""
    for line in _read_text_or_empty(root / "proc/self/cgroup").splitlines():
        _, controllers, group_name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        layout = _CGROUP_V1 if controllers else _CGROUP_V2
        # The limits of ancestors apply too, and a container mounts its group at the mount point.
        group_path = Path(group_name.lstrip("/"))
        for path in (group_path, *group_path.parents):
            yield root / layout.mount_point / path, layout


def _read_used_bytes(directory: Path, layout: _CgroupLayout) -> int:
    """Return the memory usage of the control group in `directory`, without the page cache."""
    statistics = dict(map(str.split, _read_text_or_empty(directory / "memory.stat").splitlines()))
    page_cache_bytes = sum(int(statistics.get(key, 0)) for key in layout.page_cache_keys)
    return int(_read_text_or_empty(directory / layout.usage_file) or 0) - page_cache_bytes


def _read_text_or_empty(path: Path) -> str:
    return path.read_text().strip() if path.exists() else ""
