import subprocess
import sys

import pytest

from jaxops._jax import versions


@pytest.mark.parametrize("version", ["0.10.2", "0.11.0.dev20260901", "1.0.0"])
def test_supported_versions_pass(version):
    assert versions.check("jaxlib", version) is None


def test_an_old_jaxlib_is_refused_at_import():
    program = "import jax, jaxlib; jaxlib.__version__ = '0.9.1'; import jaxops"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "ImportError: jaxops needs jaxlib 0.10.2 or later, but 0.9.1" in result.stderr
