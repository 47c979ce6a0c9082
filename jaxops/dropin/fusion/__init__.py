"""Loop fusion: elementwise work and its sums become a few passes over memory."""
