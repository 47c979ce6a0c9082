import pytest

from jaxops.dropin import cost_model


@pytest.fixture(autouse=True)
def small_arrays_are_fused(request, monkeypatch, cpu_only):
    if not request.node.get_closest_marker("as_shipped"):
        monkeypatch.setattr(cost_model, "MIN_LOOP", 256)
        monkeypatch.setattr(cost_model, "MIN_WORK", 256)
        monkeypatch.setattr(cost_model, "is_large_product", lambda rows, *_: rows >= 8)
