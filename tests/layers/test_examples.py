import pytest
from huggingface_hub.errors import LocalEntryNotFoundError

from examples import pretrained_transformers, ragged_classifier, resnet18, text_matcher
from tests.support import kernel_runs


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
