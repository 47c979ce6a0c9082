import pytest
from huggingface_hub.errors import LocalEntryNotFoundError

from examples import segmentation, sentence_embeddings, wav2vec2
from tests.support import kernel_runs

pytestmark = pytest.mark.as_shipped


def test_segmentation_learns():
    """A third of the pixels are the shape's."""
    with kernel_runs() as runs:
        assert segmentation.main(["--steps", "80", "--largest", "32", "--levels", "2"]) > 0.8
    assert {"jaxops_var_conv_kernel_grad", "jaxops_resize_grad"} <= {target for target, _ in runs}


def test_wav2vec2_equals_a_loop_and_learns():
    """The example itself compares the logits and the gradients."""
    try:
        with kernel_runs() as runs:
            before, after = wav2vec2.main(["--seconds", "0.2", "0.6", "--layers", "1"])
    except LocalEntryNotFoundError:
        pytest.skip("the Hugging Face Hub cannot be reached")
    assert after < before
    assert {"jaxops_var_conv_kernel_grad", "jaxops_score_loop"} <= {target for target, _ in runs}


def test_sentence_embeddings_find_the_answer():
    try:
        with kernel_runs() as runs:
            assert "dough" in sentence_embeddings.main(["--checked", "1"])
    except LocalEntryNotFoundError:
        pytest.skip("the Hugging Face Hub cannot be reached")
    assert runs["jaxops_score_loop", "gemm"] == 6
    assert runs["jaxops_packed_var_conv", "direct"] == 6 * 6
