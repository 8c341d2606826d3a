"""What `lean-train` runs. A recipe is a file with a `Config` dataclass and `main(config, strategy)`."""
