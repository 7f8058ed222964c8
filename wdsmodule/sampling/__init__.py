"""Which samples make which batch. Pure arithmetic, so every rank and worker computes its own."""
