"""Checkpoints that any strategy loads, and exports that `from_pretrained` opens."""
