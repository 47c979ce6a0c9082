"""The tools for reading and rewriting a jaxpr that `accelerate`, `freeze` and `ragged.vmap` share.

docs/rewriting.md shows them at work.
"""
