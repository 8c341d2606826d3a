"""From the files and datasets that a user names to training and held-out rows: read, parse, cache, mix and split."""
