"""Page faults and resident memory, with and without keeping what a step frees."""

import ctypes.util
import pathlib
import platform
import re

import pytest

from tests.transforms.processes import ROOT, python

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="concerns glibc's malloc")


def run(name, **environment):
    environment |= {"JAX_PLATFORMS": "cpu", "PYTHONPATH": ROOT}
    return python("-m", "tests.robustness.memory_scenarios", name, **environment)


@pytest.fixture
def recent_glibc():
    if tuple(map(int, platform.libc_ver()[1].split(".")[:2])) < (2, 33):
        pytest.skip("needs glibc 2.33")


@pytest.mark.usefixtures("recent_glibc")
@pytest.mark.parametrize("name", ["kept_before_start", "kept_after_start"])
def test_freed_memory_is_kept(name):
    """Without the cache of small chunks, which by chance can keep a block from being reused."""
    run(name, GLIBC_TUNABLES="glibc.malloc.tcache_count=0")


@pytest.mark.usefixtures("recent_glibc")
def test_freed_memory_is_kept_with_the_default_malloc():
    """In about one process of a hundred it is not; see docs/install.md."""
    assert any(run("say_whether_kept").strip() == "True" for _ in range(3))


def test_nothing_is_changed_under_an_allocator_that_would_not_keep_it():
    library = ctypes.util.find_library("tcmalloc_minimal") or ctypes.util.find_library("jemalloc")
    if not library:
        pytest.skip("needs tcmalloc or jemalloc")
    run("under_another_allocator", LD_PRELOAD=library)


def test_huge_pages_cover_the_whole_temporary_block():
    setting = pathlib.Path("/sys/kernel/mm/transparent_hugepage/enabled")
    version = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    if version < (6, 11) or not setting.exists() or "[never]" in setting.read_text():
        pytest.skip("needs Linux 6.11 and transparent huge pages")
    run("huge_pages_for_the_whole_block")
