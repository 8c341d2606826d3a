"""Every family of transformers that generates text gives the plain model's results, or is refused with the cause."""

import copy
import traceback
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch
from families import CLASSES, TooLarge, tiny
from helpers import token_rows
from layouts import LAYOUTS
from ranks import run_ranks
from safetensors.torch import load_file
from torch.nn import functional as F

from lean_trainer import Learner, SingleDevice, UsageError, load_model
from lean_trainer.models import FrozenCopy, add_lora, freeze_towers
from lean_trainer.sampling import LocalSampler, SamplingSettings

pytestmark = pytest.mark.slow
ROWS = token_rows(3, longest=12)
OUTCOMES = Counter()
# Their own loss isn't next-token cross-entropy, or their logits see later tokens. No other family may be refused.
REFUSED = {
    *(f"{name}ForCausalLM" for name in ("Bart", "BigBirdPegasus", "Blenderbot", "BlenderbotSmall", "CpmAnt", "MBart")),
    *(f"{name}ForCausalLM" for name in ("Mvp", "PLBart", "Pegasus", "ProphetNet", "TrOCR", "Whisper")),
    *("PaliGemmaForConditionalGeneration", "XLMWithLMHeadModel", "XLNetLMHeadModel"),
}
# Their own `generate` gives other probabilities than their forward pass.
NOT_SAMPLED = {
    *(f"{name}ForCausalLM" for name in ("Camembert", "Data2VecText", "Moshi", "Roberta", "RobertaPreLayerNorm")),
    *(f"{name}ForCausalLM" for name in ("XLMRoberta", "XLMRobertaXL")),
}


def own_logprobs(model, ids, labels):
    logits = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, :-1].float()
    labels = torch.tensor(labels[1:])
    return -F.cross_entropy(logits, labels, reduction="none")[labels != -100]


def skip(name, reason):
    assert name not in WELL_KNOWN.values(), reason
    OUTCOMES["not built"] += 1
    pytest.skip(f"{reason:.200}")


@contextmanager
def skipped_if_transformers_cannot(name):
    """For a block that runs none of our package. An error in the tests' own code still fails."""
    try:
        yield
    except TooLarge as error:
        skip(name, str(error))
    except Exception as error:
        if Path(traceback.extract_tb(error.__traceback__)[-1].filename).parent == Path(__file__).parent:
            raise
        skip(name, f"transformers can't build, run or reopen its shrunken config: {error!r}")


def stored(folder):
    return {name: t for path in folder.glob("model*.safetensors") for name, t in load_file(path).items()}


@pytest.mark.parametrize("name", sorted(CLASSES))
def test_a_family_gives_the_plain_results_or_is_refused(name, tmp_path):
    with skipped_if_transformers_cannot(name):
        model = tiny(name)
        plain = copy.deepcopy(model)
        loss = -torch.cat([own_logprobs(plain, row["input_ids"], row["labels"]) for row in ROWS]).mean()
        loss.backward()
        model.save_pretrained(tmp_path / "in")
        half = type(model).from_pretrained(tmp_path / "in", dtype=torch.bfloat16)
    if not loss.isfinite():
        skip(name, "its own loss isn't finite")

    loaded = freeze_towers(load_model(tmp_path / "in", strategy=SingleDevice(device="cpu")))
    if name in REFUSED:
        with pytest.raises(UsageError, match=name):
            Learner(loaded)
        OUTCOMES["refused"] += 1
        return
    learner = Learner(loaded, optimizer=lambda p: torch.optim.SGD(p, lr=0.0), dropout=False, micro_batch_tokens=30)
    assert type(loaded) is type(model)

    assert learner.forward_backward(ROWS)["loss"] == pytest.approx(loss.item(), rel=1e-4)
    own = dict(loaded.named_parameters())
    pairs = [(own[key].grad, p.grad) for key, p in plain.named_parameters() if p.grad is not None and p.grad.any()]
    assert all(actual is not None for actual, _ in pairs)
    actual, expected = (torch.cat([pair[side].flatten() for pair in pairs]) for side in (0, 1))
    assert (actual - expected).norm() < 1e-3 * expected.norm()
    learner.step()

    learner.export(tmp_path / "out")
    reopened = load_model(tmp_path / "out", strategy=SingleDevice(device="cpu"))
    assert type(reopened) is type(model)
    torch.testing.assert_close(reopened.state_dict(), model.state_dict(), atol=0, rtol=0)
    tied = {key for pair in model.all_tied_weights_keys.items() for key in pair}  # either of two names may be stored
    before, after = ({k: t for k, t in stored(tmp_path / side).items() if k not in tied} for side in ("in", "out"))
    torch.testing.assert_close(after, before, atol=0, rtol=0)

    in_bf16 = FrozenCopy(loaded, torch.device("cpu"), torch.bfloat16)
    in_bf16.load(learner.named_weights(dtype=torch.bfloat16))
    torch.testing.assert_close(dict(in_bf16.model.named_parameters()), dict(half.named_parameters()), atol=0, rtol=0)

    prompts = [row["input_ids"][:length] for row, length in zip(ROWS, (7, 3, 5), strict=True)]
    if name in NOT_SAMPLED:
        with pytest.raises(UsageError, match=name):
            LocalSampler(loaded).sync(learner)
        OUTCOMES["trains, and the sampler refuses it"] += 1
        return
    sampler = LocalSampler(loaded)
    sampler.sync(learner)
    groups = sampler.sample(prompts, SamplingSettings(group_size=2, max_new_tokens=4), [1, 2, 3])
    for prompt, group in zip(prompts, groups, strict=True):
        for completion in group:
            ids, labels = prompt + completion.token_ids, [-100] * len(prompt) + completion.token_ids
            with torch.no_grad():
                expected = own_logprobs(plain, ids, labels)
            torch.testing.assert_close(torch.tensor(completion.logprobs), expected, atol=1e-3, rtol=0)
    OUTCOMES["packed" if learner.objective.packed else "padded"] += 1


def test_most_families_were_walked():
    """`pytest -s` shows the counts."""
    print(dict(OUTCOMES))
    if OUTCOMES.total() < len(CLASSES):
        pytest.skip("only some families were run")
    assert OUTCOMES["packed"] + OUTCOMES["padded"] >= 200


WELL_KNOWN = {
    "Llama 2, 3; SmolLM2": "LlamaForCausalLM",
    "Llama 4": "Llama4ForConditionalGeneration",
    "Qwen2, 2.5": "Qwen2ForCausalLM",
    "Qwen2.5-VL": "Qwen2_5_VLForConditionalGeneration",
    "Qwen3": "Qwen3ForCausalLM",
    "Qwen3 MoE": "Qwen3MoeForCausalLM",
    "Qwen3-VL": "Qwen3VLForConditionalGeneration",
    "Qwen3.5": "Qwen3_5ForConditionalGeneration",
    "Gemma 2": "Gemma2ForCausalLM",
    "Gemma 3": "Gemma3ForConditionalGeneration",
    "Gemma 4": "Gemma4ForConditionalGeneration",
    "Mistral": "MistralForCausalLM",
    "Mistral 3": "Mistral3ForConditionalGeneration",
    "Mixtral": "MixtralForCausalLM",
    "DeepSeek-V3": "DeepseekV3ForCausalLM",
    "GLM-4": "Glm4ForCausalLM",
    "gpt-oss": "GptOssForCausalLM",
    "Phi-3, 4": "Phi3ForCausalLM",
    "OLMo 2": "Olmo2ForCausalLM",
    "Granite": "GraniteForCausalLM",
    "Mamba": "MambaForCausalLM",
    "GPT-2": "GPT2LMHeadModel",
}
PADDED = {"Llama 4", "Qwen3.5", "gpt-oss", "Mamba"}
REFUSED_BY = {"ddp2": (), "fsdp2": (), "cp2": PADDED, "tp2": {"DeepSeek-V3", "Mamba", "GPT-2"}, "zero3": ()}


def one_step(model, strategy):
    learner = Learner(model, strategy=strategy, optimizer=lambda p: torch.optim.SGD(p, lr=0.1), dropout=False)
    learner.forward_backward(learner.strategy.shard(ROWS))
    learner.step()
    return learner, torch.cat(learner.strategy.gather(learner.logprobs(learner.strategy.shard(ROWS))))


def each_family_after_a_step():
    models, results = {name: freeze_towers(tiny(name)) for name in WELL_KNOWN.values()}, {}
    for layout in REFUSED_BY:  # DeepSpeed comes last, since it changes its process
        strategy, results[layout] = LAYOUTS[layout][1](), dict.fromkeys(models)
        for name, model in models.items():
            with suppress(UsageError):
                results[layout][name] = one_step(copy.deepcopy(model), copy.copy(strategy))[1]
    return results


def plain_after_a_step(model):
    def logprobs():
        return torch.cat([own_logprobs(model, row["input_ids"], row["labels"]) for row in ROWS])

    (-logprobs().mean()).backward()
    torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1).step()
    return logprobs().detach()


def test_well_known_families_train_under_each_strategy_and_with_lora():
    by_layout = run_ranks(2, each_family_after_a_step, deadline=900)[-1]
    for title, name in WELL_KNOWN.items():
        expected = plain_after_a_step(tiny(name))
        for layout, results in by_layout.items():
            if title in REFUSED_BY[layout]:
                assert results[name] is None, f"{name} under {layout}"
            else:
                torch.testing.assert_close(results[name], expected, atol=2e-4, rtol=0, msg=f"{name} under {layout}")
        assert Learner(tiny(name)).objective.packed == (title not in PADDED)
        if title == "Mamba":  # it needs its targets named
            with pytest.raises(UsageError):
                add_lora(tiny(name), 2)
            continue
        adapted = add_lora(freeze_towers(tiny(name)), 2)
        expected = plain_after_a_step(copy.deepcopy(adapted).eval())
        torch.testing.assert_close(one_step(adapted, SingleDevice(device="cpu"))[1], expected, atol=2e-4, rtol=0)
