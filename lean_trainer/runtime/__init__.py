"""What the rest stands on: ranks, seeds, threads, and other libraries' private names."""
