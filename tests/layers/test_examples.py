import pytest
from huggingface_hub.errors import LocalEntryNotFoundError

from examples import pretrained_transformers, ragged_classifier, resnet18, save_models, text_matcher
from tests.support import kernel_runs
from tests.transforms.processes import python


def ran(runs):
    return {target.removeprefix("jaxops_") for target, _ in runs}


def test_ragged_classifier_learns_with_one_compilation(capsys):
    with kernel_runs() as runs:
        assert ragged_classifier.main(["--steps", "40", "--largest", "48"]) > 0.85
    assert capsys.readouterr().out.count("compiling") == 1
    assert ran(runs) >= {"var_conv_kernel_grad", "batch_norm_grad", "max_pool_grad", "resize"}


def test_text_matcher_learns():
    with kernel_runs() as runs:
        assert text_matcher.main(["--steps", "60", "--modules", "60"]) > 0.65
    assert ran(runs) >= {"match_matrix_left_grad", "var_conv", "topk_avg_pool_grad"}


def test_pretrained_resnet18():
    """The example itself compares the logits."""
    try:
        with kernel_runs() as runs:
            cat, coffee, _ = resnet18.main(["--size", "160"])
    except LocalEntryNotFoundError:
        pytest.skip("the Hugging Face Hub cannot be reached")
    assert "cat" in cat and coffee in ("espresso", "cup")
    assert ran(runs) >= {"packed_conv", "max_pool"}


@pytest.mark.usefixtures("cpu_only")
def test_saved_models_are_served_without_their_libraries(tmp_path):
    try:
        save_models.main([str(tmp_path), "--precision", "bfloat16"])
    except LocalEntryNotFoundError:
        pytest.skip("the Hugging Face Hub cannot be reached")
    script = f"""
import sys
sys.modules.update(flax=None, safetensors=None)
import jaxops
from examples import serve_models
serve_models.main([{str(tmp_path)!r}])
print("calls ->", sum(n for op, n in jaxops.native_calls().items() if "packed" in op))
"""
    replies = dict(line.split(" -> ") for line in python("-c", script).splitlines()[1:])
    assert "cat" in replies["chelsea"] and replies["coffee"] in ("espresso", "cup")
    assert "dough" in replies["How do I bake bread?"]
    assert int(replies["calls"]) >= 3 * 20 + 4 * 36
    assert "Owls" in replies["Which birds are nocturnal?"]


@pytest.mark.as_shipped
def test_pretrained_whisper_encoder():
    """The example itself compares the results and the gradients."""
    try:
        with kernel_runs() as runs:
            pretrained_transformers.main(["--models", "whisper", "--seconds", "2", "--untimed"])
    except LocalEntryNotFoundError:
        pytest.skip("the Hugging Face Hub cannot be reached")
    assert runs["jaxops_score_loop", "gemm"] == 3 * 4
    assert runs["jaxops_packed_conv", "direct"] >= 6 * 4
