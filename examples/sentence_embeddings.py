"""Embeds texts of different lengths with all-MiniLM-L6-v2, as one ragged batch.

The model is written for a single text, so it has no padding and no mask. Frozen, it compiles once
for any texts that fit the capacity. The weights (91 MB, Apache 2.0) come from the Hugging Face Hub.
"""

import argparse
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer, Truncation

import jaxops
from jaxops import LoDTensor, ragged

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LAYERS, HEADS, LONGEST = 6, 12, 256
TOLERANCE = 1e-4
TEXTS = (
    "How do I bake bread?",
    "The train to the coast leaves every hour from the second platform.",
    "Knead the dough, let it rise overnight, and put the loaf in a hot oven for forty minutes.",
    "Owls hunt at night.",
)


def pretrained_weights() -> dict[str, np.ndarray]:
    return load_file(hf_hub_download(MODEL, "model.safetensors"))


def embed(weights: Mapping[str, Any], tokens: jax.Array) -> jax.Array:
    """One text's `(length,)` token ids, as a vector of length 1."""

    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(name: str, x: jax.Array) -> jax.Array:
        scale, bias = (weights[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        return jax.nn.standardize(x, epsilon=1e-12) * scale + bias

    words, positions, kinds = (
        jnp.asarray(weights[f"embeddings.{name}_embeddings.weight"])
        for name in ("word", "position", "token_type")
    )
    x = norm("embeddings", words[tokens] + positions[: tokens.shape[0]] + kinds[0])
    for layer in (f"encoder.layer.{i}" for i in range(LAYERS)):
        query, key, value = (
            dense(f"{layer}.attention.self.{name}", x).reshape(x.shape[0], HEADS, -1)
            for name in ("query", "key", "value")
        )
        y = jax.nn.dot_product_attention(query, key, value).reshape(x.shape)
        x = norm(f"{layer}.attention.output", x + dense(f"{layer}.attention.output.dense", y))
        y = jax.nn.gelu(dense(f"{layer}.intermediate.dense", x), approximate=False)
        x = norm(f"{layer}.output", x + dense(f"{layer}.output.dense", y))
    return x.mean(0) / jnp.linalg.norm(x.mean(0))


def main(arguments: Sequence[str] | None = None) -> str:
    """Gives the text that is nearest to the first."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="*", default=TEXTS, help="a query, and texts to search")
    parser.add_argument("--checked", type=int, default=4, help="how many to run alone as well")
    options = parser.parse_args(arguments)
    if len(texts := options.texts) < 2:
        parser.error("give a query and at least one other text")
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.padding, tokenizer.truncation = None, Truncation(LONGEST)
    encode = tokenizer.compile().encode
    tokens = [np.array(encode(text).ids, np.int32) for text in texts]
    capacity = -(-sum(map(len, tokens)) // 64) * 64

    weights = jax.device_put(pretrained_weights())
    serve = jaxops.freeze(ragged.vmap(functools.partial(embed, weights)))
    # A GPU would otherwise round each product's operands to TF32.
    with jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest"):
        vectors = np.asarray(serve(LoDTensor.from_list(tokens, capacity, (LONGEST,))))
        for ids, found in zip(tokens[: options.checked], vectors, strict=False):
            error = np.abs(found - jax.jit(embed)(weights, ids)).max()
            print(f"{len(ids)} tokens: {error:.1e} from the text alone")
            if not error <= TOLERANCE:
                raise SystemExit(f"that is more than {TOLERANCE}")
    ranked = sorted(zip(vectors[1:] @ vectors[0], texts[1:], strict=True), reverse=True)
    print(texts[0], *(f"  {similarity:.2f} {text}" for similarity, text in ranked), sep="\n")
    return ranked[0][1]


if __name__ == "__main__":
    main()
