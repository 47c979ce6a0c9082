"""Reference implementations in plain JAX, called twins: one for each primitive.

A twin is the primitive's default lowering, and gives its higher derivatives.
"""
