"""This trainer beside HF Trainer and TRL. Run `python -m benchmarks --help`."""
