"""Resident memory over a long GRPO run on a CPU. Lengths are ragged, so new shapes keep reaching the kernels.

python -m benchmarks.long_run   # fails if the last step holds over 1.15 times the memory of step 10
"""

import argparse
import multiprocessing
import random
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from string import ascii_lowercase

import psutil
import torch
import transformers

from lean_trainer import SingleDevice
from lean_trainer.builtin import character_tokenizer
from lean_trainer.rl import GRPOConfig, GRPOTrainer

BASELINE_STEP, ALLOWED_GROWTH = 10, 1.15
VOCABULARY, MEAN_REPLY_TOKENS = 1024, 16
HEAD_DIM = 64


def random_llama(layers: int, width: int) -> transformers.LlamaForCausalLM:
    """With SmolLM2's proportions. Many of its tokens end a reply, so that replies differ in length."""
    heads = width // HEAD_DIM
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=width * 8 // 3,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 3,
        tie_word_embeddings=True,
        eos_token_id=[1, *range(VOCABULARY - VOCABULARY // MEAN_REPLY_TOKENS, VOCABULARY)],
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config)


def run(precision: str, steps: int, layers: int, width: int) -> tuple[list[float], float]:
    """The resident MiB in each step, and the run's seconds."""
    generator, resident = random.Random(0), []

    def reward(completions: list[str], **_: object) -> list[float]:
        resident.append(psutil.Process().memory_info().rss / 2**20)
        return [generator.random() for _ in completions]

    config = GRPOConfig(batch_size=4, group_size=4, max_new_tokens=48, max_steps=steps, precision=precision)
    lengths = [generator.randint(8, 64) for _ in range(steps * config.batch_size)]
    trainer = GRPOTrainer(
        random_llama(layers, width),
        config,
        tokenizer=character_tokenizer(map(chr, range(32, 30 + VOCABULARY))),
        train_data=[{"prompt": "".join(generator.choices(ascii_lowercase, k=length))} for length in lengths],
        rewards=reward,
        strategy=SingleDevice(device="cpu"),
    )
    started = time.monotonic()
    trainer.fit()
    return resident, time.monotonic() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--precisions", nargs="+", choices=["fp32", "bf16"], default=["fp32", "bf16"])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--width", type=int, choices=[192, 384, 576], help="576, or 192 where bf16 is emulated")
    options = parser.parse_args()
    if options.steps <= BASELINE_STEP:
        parser.error(f"--steps must be above {BASELINE_STEP}")
    results = {}
    for precision in options.precisions:
        is_emulated = precision == "bf16" and not torch.ops.mkldnn._is_mkldnn_bf16_supported()  # many times slower
        width = options.width or (192 if is_emulated else 576)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:  # each starts with a clean heap
            results[precision, width] = process.submit(run, precision, options.steps, options.layers, width).result()
    print(f"| Run | MiB at step {BASELINE_STEP} | Halfway | At step {options.steps} | Growth | Seconds |")
    print("|---|--:|--:|--:|--:|--:|")
    growths = []
    for (precision, width), (resident, seconds) in results.items():
        first, halfway, last = resident[BASELINE_STEP - 1], resident[options.steps // 2 - 1], resident[-1]
        growths.append(last / first)
        title = f"{precision}, {options.layers} layers of width {width}"
        print(f"| {title} | {first:.0f} | {halfway:.0f} | {last:.0f} | {last / first:.2f}x | {seconds:.0f} |")
    sys.exit(max(growths) > ALLOWED_GROWTH)


if __name__ == "__main__":
    main()
