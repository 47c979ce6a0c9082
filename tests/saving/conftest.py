import pytest


@pytest.fixture
def path(tmp_path, cpu_only):
    return tmp_path / "model.jaxops"
