"""From the files and datasets that a user names to training and held-out rows: read, cache, mix and split."""
