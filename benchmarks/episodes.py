"""Episodes of a fixed number of turns and tokens, for this trainer and for TRL's loop of tool calls.

Every reply runs to its limit, and counts as a call whatever it says. Both sides get Qwen2.5's template, since TRL needs
one that renders tools.
"""

from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

from transformers import AutoModelForCausalLM
from transformers.utils import get_json_schema

from benchmarks import peers
from benchmarks.inputs import load_tokenizer
from benchmarks.job import Job, Row
from benchmarks.meter import Meter
from benchmarks.ours import make_strategy, settings
from lean_trainer import load_model
from lean_trainer.rl import GRPOConfig, GRPOTrainer, Turn

OUTPUT = "the total cost of each day is more than half of the week so he buys how many she has left and then the day"


def search(query: str) -> str:
    """Look something up.

    Args:
        query: What to look for.
    """
    return OUTPUT


class AlwaysCalls:
    def __init__(self, row: Row) -> None:
        pass

    def step(self, reply: str) -> Turn:
        return Turn([{"role": "tool", "name": "search", "content": search(reply)}])


def tool_tokenizer(job: Job) -> Any:
    tokenizer = load_tokenizer(job.model)
    tokenizer.chat_template = (Path(find_spec("trl").origin).parent / "chat_templates/qwen2_5.jinja").read_text()
    return tokenizer


def chats(job: Job) -> list[Row]:
    return [{"prompt": [{"role": "user", "content": row["question"]}]} for row in job.rows]


def ours(job: Job, meter: Meter, *, turns: int) -> None:
    def tick(_: Any, record: dict[str, Any]) -> None:
        meter.result["sampling_seconds"].append(record["sampling_seconds"])
        meter.result.setdefault("episode_tokens", []).append(record["tokens"])
        meter.tick()

    strategy = make_strategy(job, "single")
    trainer = GRPOTrainer(
        load_model(job.model, strategy=strategy),
        GRPOConfig(**settings(job), group_size=job.group, max_new_tokens=job.new_tokens // turns, max_turns=turns),
        tokenizer=tool_tokenizer(job),
        rewards=meter.reward,
        environment=AlwaysCalls,
        train_data=[row | {"tools": [get_json_schema(search)]} for row in chats(job)],
        strategy=strategy,
        callbacks=[tick],
    )
    trainer.rollouts.chat_format.stop_ids = ()
    meter.start()
    trainer.fit()


def trl(job: Job, meter: Meter, *, turns: int, micro: int) -> None:
    import trl
    from datasets import Dataset

    model = AutoModelForCausalLM.from_pretrained(job.model, dtype="float32")
    never = model.config.vocab_size

    class Timed(trl.GRPOTrainer):
        def _generate_and_score_completions(self, *args: Any, **kwargs: Any) -> Any:
            self.eos_token_ids, started = [never], meter.now()
            batch = super()._generate_and_score_completions(*args, **kwargs)
            meter.result["sampling_seconds"].append(meter.now() - started)
            meter.result["generated"][-1] = int((batch["completion_mask"] * batch["tool_mask"]).sum())
            tokens = int(batch["prompt_mask"].sum() + batch["completion_mask"].sum())
            meter.result.setdefault("episode_tokens", []).append(tokens)
            return batch

    def as_a_call(*_: Any, **__: Any) -> dict[str, Any]:
        call = {"type": "function", "function": {"name": "search", "arguments": {"query": ""}}}
        return {"role": "assistant", "content": "", "tool_calls": [call]}

    options = {"num_generations": job.group, "max_completion_length": 4096, "shuffle_dataset": False}
    options |= {"max_tool_calling_iterations": turns - 1}
    options["generation_kwargs"] = {"eos_token_id": never, "max_new_tokens": job.new_tokens // turns}
    with mock.patch("trl.trainer.grpo_trainer.parse_response", as_a_call):
        peers.run(
            Timed,
            meter,
            losses=False,
            model=model,
            args=trl.GRPOConfig(**peers.arguments(job, micro) | options),
            reward_funcs=meter.reward,
            tools=[search],
            train_dataset=Dataset.from_list(chats(job)),
            processing_class=tool_tokenizer(job),
        )
