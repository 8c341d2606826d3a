from lean_trainer.objectives.causal_lm.packing import REUSED_PER_TOKEN, build_pack, plan_packs  # noqa: F401  # MOVED
