from lean_trainer.runtime.threads import EventLoop, Worker  # noqa: F401  # MOVED
