from lean_trainer.checkpoint.files import require_finite as require_finite  # MOVED
