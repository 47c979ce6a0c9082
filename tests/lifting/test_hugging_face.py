"""Hugging Face's Flax models, unmodified and with random weights, against a loop.

They need their own packages, which `make test-hugging-face` installs.
"""

import jax
import numpy as np
import pytest

from jaxops import LoDTensor, native_calls, ragged
from tests.whole_model.checks import assert_same

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.as_shipped
SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}


def texts(rng):
    return [rng.integers(0, 99, n, np.int32) for n in (50, 2)]


def bert(rng):
    config = transformers.BertConfig(99, intermediate_size=32, **SIZES)
    return transformers.FlaxBertModel, config, texts(rng), lambda ids: ids


def gpt2(rng):
    config = transformers.GPT2Config(99, 64, 32, 1, 4)
    return transformers.FlaxGPT2LMHeadModel, config, texts(rng), lambda ids: ids


def vit(rng):
    """It takes images of one size only."""
    config = transformers.ViTConfig(intermediate_size=32, image_size=32, patch_size=4, **SIZES)
    images = [rng.standard_normal((*size, 3), np.float32) for size in ((40, 23), (9, 50))]

    def resized(image):
        return jax.image.resize(image, (32, 32, 3), "linear").transpose(2, 0, 1)

    return transformers.FlaxViTModel, config, images, resized


def wav2vec2(rng):
    layers = {"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
    norms = {"feat_extract_norm": "layer", "do_stable_layer_norm": True}
    positions = {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    config = transformers.Wav2Vec2Config(
        intermediate_size=32, **SIZES, **layers, **norms, **positions
    )
    clips = [rng.standard_normal(n, np.float32) for n in (555, 70)]
    return transformers.FlaxWav2Vec2ForCTC, config, clips, lambda clip: clip


@pytest.mark.parametrize("build", [bert, gpt2, vit, wav2vec2])
def test_a_model_equals_a_loop(build, rng):
    kind, config, samples, prepare = build(rng)
    model = kind(config, _do_init=False)
    weights = jax.tree.map(
        lambda a: np.float32(rng.normal(0, 0.3, a.shape)), model.params_shape_tree
    )

    def f(weights, sample):
        return model(prepare(sample)[None], params=weights)[0][0]

    before = native_calls()
    found = jax.jit(ragged.vmap(f, (None, 0)))(weights, LoDTensor.from_list(samples))
    assert_same(list(found), jax.jit(lambda: [f(weights, sample) for sample in samples])())
    assert (native_calls() - before)["score_loop"]
