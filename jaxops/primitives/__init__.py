"""JAX primitives: shapes, derivatives, batching and lowering.

Every operand and result has a leading ensemble axis E. Each position along it, a member, is an
independent problem with its own weights. Ops call with E = 1, and `vmap` over weights makes more.
"""
