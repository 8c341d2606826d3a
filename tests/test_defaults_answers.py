"""The built-in rewards pay for a right answer in the reply, and for nothing else. The cases are model-labelled."""

import math

import pytest
import torch
import transformers
from helpers import SHAPE, decoder, tokenizer

from lean_trainer import SingleDevice, UsageError
from lean_trainer.rl import Completion, GRPOConfig, GRPOTrainer, RewardModel
from lean_trainer.rl.answers import answer_reward, format_reward

# What a model writes before its reasoning, and between that and its reply.
REASONING = {
    "qwen": ("<think>\n", "\n</think>\n\n"),
    "gpt-oss": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    "gemma4": ("<|channel>thought\n", "\n<channel|>"),
    "mistral": ("[THINK]", "[/THINK]"),
}
TAGS = ["<think>", "</think>", "<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|channel>", "<channel|>"]
TAGS += ["[THINK]", "[/THINK]"]


def score(text, gold, question=""):
    return answer_reward(completions=[text], answer=[gold], prompts=[question])[0]


class Scripted:
    """Gives each prompt these replies. One that doesn't end in <eos> is cut off."""

    def __init__(self, own_tokenizer, replies):
        ids = [own_tokenizer.encode(reply, add_special_tokens=False) for reply in replies]
        self.group = [Completion(each, [-4.0] * len(each), each[-1] == own_tokenizer.eos_token_id) for each in ids]

    def load_weights(self, named_tensors):
        pass

    def sample(self, prompts, settings, seeds):
        return [list(self.group) for _ in prompts]


def rewards_in_training(replies, *, opening="", question="How many?", gold=58, reward=answer_reward):
    """The rewards of one GRPO step. The tags are special tokens, and the template ends the prompt with `opening`."""
    own, seen = tokenizer(), []
    own.add_special_tokens({"additional_special_tokens": TAGS})
    own.chat_template = own.chat_template.replace("a:{% endif %}", "a:{{ " + repr(opening) + " }}{% endif %}")

    def note(prompts, completions, answer):
        seen.extend(reward(prompts=prompts, completions=completions, answer=answer))
        return [0.0] * len(completions)

    config = GRPOConfig(batch_size=1, group_size=len(replies), max_new_tokens=100, max_steps=1)
    rows = [{"prompt": [{"role": "user", "content": question}], "answer": gold}]
    model, sampler = decoder(vocab_size=len(own)), Scripted(own, replies)
    GRPOTrainer(model, config, tokenizer=own, train_data=rows, rewards=[reward, note], sampler=sampler).fit()
    return seen


@pytest.mark.parametrize(
    ("gold", "copied", "worked"),
    [
        (58, "#### 31 + 27", "#### 31 + 27 = 58"),
        (58, "#### 116/2", "#### 58 = 60 - 2"),
        (58, "It is 1 * 58", "It is 1 * 58 = 58"),
        (243, r"\boxed{3^{5}}", r"\boxed{3^{5} = 243}"),
        (120, r"\boxed{5!}", r"\boxed{120}"),
        (10, r"\boxed{\binom{5}{2}}", r"\boxed{\binom{5}{2} = 10}"),
        ("3/4", r"\boxed{\frac{6}{8}}", r"\boxed{\frac{3}{4}}"),
        ("7x", "#### 3x + 4x", r"#### x \cdot 7"),
    ],
)
def test_work_that_is_left_undone_is_no_answer(gold, copied, worked):
    assert (score(copied, gold), score(worked, gold)) == (0, 1)


@pytest.mark.parametrize(
    ("question", "gold", "copied", "worked"),
    [
        ("Expand $(y + 3)^2$.", "y^2 + 6y + 9", "(y+3)^2", "9 + 6y + y^2"),
        (r"Simplify $\sqrt{12}$.", r"2\sqrt{3}", "√12", "2√3"),
        (r"What is $\frac{9}{2}$?", 4.5, "9/2", "4.50"),
    ],
)
def test_the_questions_own_expression_is_no_answer(question, gold, copied, worked):
    assert (score(f"#### {copied}", gold, question), score(f"#### {worked}", gold, question)) == (0, 1)
    assert score(f"#### {copied}", gold, "How far is it?") == 1


@pytest.mark.parametrize(
    "words",
    [
        *("triple 58", "a fifth of 58", "the opposite of 58", "under 58", "anything but 58", "She never had 58"),
        *("58 is a mistake", "58 nope", "58 plus one", "58 and a half", "58 halved", "58 pens is too many"),
        *("58 fails", "58 overshoots", "58 fails the checks", "I doubt it is 58", "I don't think that it is 58"),
        *("I doubt the answer is 58", r"It is unlikely to be \boxed{58}", "It is false that she has 58 pens"),
    ],
)
def test_words_that_change_or_deny_a_number_make_it_wrong(words):
    assert [score(text, 58) for text in (f"#### {words}", f"So: {words}.")] == [0, 0]


@pytest.mark.parametrize(
    "text",
    [
        *("No doubt it is 58.", "I am not sure, but it is 58.", "I doubt that I can check it.\n#### 58"),
        *("I think the answer is 58.", "The number who do not know her is 58.", "#### 58 fails"),
    ],
)
def test_doubt_about_something_else_leaves_the_answer_right(text):
    assert score(text, 58, "How many fails were there?") == 1


def test_a_right_answer_may_also_stand_in_the_question():
    question = "30% of 11/25 of the 7 cats are black. How many?"
    assert [score(f"#### {text}", gold, question) for text, gold in (("30%", 30), ("1/2", 0.5), ("7", 7))] == [1, 1, 1]


def test_a_score_is_not_a_subtraction():
    assert [score(f"#### {text}", "4-2") for text in ("5-3", "2", "4 - 2")] == [0, 0, 1]


def test_what_the_question_counts_is_a_unit():
    assert [score("#### 4 dozen", 4, f"How many {what}?") for what in ("dozen eggs", "eggs")] == [1, 0]


def test_a_reply_that_was_cut_off_has_not_ended_on_an_answer():
    assert rewards_in_training(["So 116 / 2 = 58", "So 116 / 2 = 58<eos>"]) == [0, 1]
    assert rewards_in_training(["#### 9\n#### 9", "#### 9\n#### 9<eos>"], reward=format_reward) == [0, 0.5]


def test_the_number_of_a_step_is_no_answer():
    assert score("Bob needs more eggs. Let's use steps 1.", 1) == 0


def test_a_tools_result_is_not_the_models_answer():
    assert score([{"role": "assistant", "content": "Let me see."}, {"role": "tool", "content": "58"}], 58) == 0


@pytest.mark.parametrize(
    ("gold", "same_kind", "other_kinds"),
    [
        (58, "57 pens", ["pineapple", "31 + 27"]),
        ("x + 1", "2x", ["pineapple"]),
        ("Oslo", "Bergen", ["58"]),
        ("yes", "No", ["pineapple"]),
        ("C", "(A)", ["pineapple", "58"]),
    ],
)
def test_the_format_is_paid_only_for_an_answer_of_the_golds_kind(gold, same_kind, other_kinds):
    texts = [f"#### {text}" for text in (same_kind, *other_kinds)]
    assert format_reward(completions=texts, answer=[gold] * len(texts)) == [1] + [0] * len(other_kinds)


def test_a_row_with_no_gold_does_not_train_on_the_format_alone():
    assert format_reward(completions=["#### 1"], answer=[None]) == [None]


@pytest.mark.parametrize("gold", [[8], "[8]", '["8"]', ("8", 8), {"value": 8}, torch.tensor([8]), "She has 8 pens."])
def test_a_gold_with_one_reading_is_read(gold):
    assert (score("#### 8", gold), score("#### 9", gold)) == (1, 0)


@pytest.mark.parametrize(
    "gold", ["", "Add.\n####", math.nan, [], [8, 9], "['8', '9']", "Add 3.\nThen 4.", "and then some more " * 5]
)
def test_a_gold_with_no_reading_is_refused_before_training(gold):
    with pytest.raises(UsageError, match=r"(?i)row 0.*(No final answer|isn't one answer)"):
        rewards_in_training(["#### 8<eos>", "#### 9<eos>"], gold=gold)


@pytest.mark.parametrize("family", ["qwen", "gemma4", "mistral"])
def test_reasoning_that_the_template_opened_is_no_reply(family):
    opening, closing = REASONING[family]
    assert rewards_in_training(["So far I have 58", f"Hm.{closing}It is 58.<eos>"], opening=opening) == [0, 1]


@pytest.mark.parametrize(("question", "opening"), [("No <think> tags.", ""), ("How many?", "<think>\n\n</think>\n\n")])
def test_a_prompt_that_only_has_the_tags_opens_no_reasoning(question, opening):
    assert rewards_in_training(["It is 58.<eos>", "It is 9.<eos>"], question=question, opening=opening) == [1, 0]


@pytest.mark.parametrize("family", REASONING)
def test_only_the_reply_is_judged(family):
    opening, closing = REASONING[family]
    replies = [
        f"{opening}\\boxed{{57}}{closing}It is 58.<eos>",
        f"{opening}\\boxed{{58}}{closing}It is 57.<eos>",
        f"{opening}\\boxed{{58}}",
    ]
    assert rewards_in_training(replies) == [1, 0, 0]


@pytest.fixture
def reward_model(tmp_path):
    tokenizer().save_pretrained(tmp_path)
    config = transformers.LlamaConfig(**SHAPE | {"max_position_embeddings": 40}, vocab_size=131, num_labels=1)
    transformers.LlamaForSequenceClassification(config).save_pretrained(tmp_path)
    return RewardModel(tmp_path, strategy=SingleDevice())


def test_a_reward_model_is_shown_no_reasoning(reward_model):
    plain, after_a_draft, other = reward_model(["Q"] * 3, ["Yes", "<think>No</think>\nYes", "No"])
    assert plain == after_a_draft != other


def test_a_group_that_is_too_long_for_the_reward_model_is_unscored(reward_model):
    scores = reward_model(["Q", "Q", "R", "R"], ["Yes", "Yes" * 20, "Yes" * 20, "No" * 20])
    assert math.isfinite(scores[0]) and scores[1] is None and all(map(math.isnan, scores[2:]))


def test_a_prompt_that_fills_the_reward_model_is_refused(reward_model):
    with pytest.raises(UsageError, match="reward model reads 40 tokens"):
        rewards_in_training(["Yes<eos>", "No<eos>"], question="Why? " * 10, reward=reward_model)
