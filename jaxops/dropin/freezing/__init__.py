"""The further passes of `freeze`, which can use the values of a model's weights."""
