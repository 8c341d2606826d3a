from lean_trainer.kernels.compiling import block_classes as block_classes  # MOVED
