"""The computations behind the Flax modules, written once for both NNX and Linen."""
