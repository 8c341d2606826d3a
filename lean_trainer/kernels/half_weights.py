from lean_trainer.kernels.linear import HalfLinear as HalfLinear  # MOVED
from lean_trainer.kernels.linear import HalfWeights as HalfWeights  # MOVED
from lean_trainer.kernels.linear import cast_weights as cast_weights  # MOVED
from lean_trainer.kernels.linear import using_half_weights as using_half_weights  # MOVED
