"""Every private import and every patch of JAX. docs/jax-internals.md lists them."""
