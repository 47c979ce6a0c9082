"""`ragged.vmap`: traces a function of one sample at symbolic sizes, then runs it on a batch.

Running it so is called lifting. A side is a sample's length along one of its ragged axes, and each
side is a symbol in the trace. An axis of symbolic size is called spatial.
"""
