from lean_trainer.runtime.seeding import derive_seed, seeded_host, seeded_python, seeded_torch  # noqa: F401  # MOVED
