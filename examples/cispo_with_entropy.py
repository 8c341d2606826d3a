"""A loss of your own: CISPO with an entropy bonus.

lean-train grpo_qwen --loss examples/cispo_with_entropy.py:loss
"""


def loss(logprobs, tokens):
    ratio = (logprobs - tokens["old_logprobs"]).exp().detach()
    cispo = -ratio.clamp(max=5) * tokens["advantage"] * logprobs
    return cispo - 0.01 * tokens.entropy, {"policy_entropy": tokens.entropy}
