"""Shows what runs: `explain`, `profile` and the self-check."""
