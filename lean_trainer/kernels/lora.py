from lean_trainer.kernels.linear import lora_classes as lora_classes  # MOVED
