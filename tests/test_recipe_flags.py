"""The flags that recipes share: several sources, weights, chat templates and revisions."""

import json
from pathlib import Path

import pytest
import transformers
from helpers import assert_close, decoder, tokenizer
from safetensors.torch import load_file

from lean_trainer import builtin
from lean_trainer.cli import main

SIDES = ("chosen", "rejected")
TEMPLATE = (
    "{% for turn in messages %}[{{ turn.role }}]{{ turn.content }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
THINKING = "{% if enable_thinking is false %}(no thinking){% endif %}" + TEMPLATE
GRPO = "grpo_qwen --model model --max-steps 1 --max-new-tokens 2 --group-size 2 --output-dir out"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # so that the folder which loading a recipe adds is removed afterwards
    write("pairs.jsonl", [{"prompt": f"p{n}", "completion": f"c{n}"} for n in range(30)])
    Path("tickets.csv").write_text("ticket,completion\n" + "".join(f"t{n},r{n}\n" for n in range(10)))
    write("texts.jsonl", [{"text": f"text {n}"} for n in range(40)])
    write("lines.jsonl", [{"text": f"line {n}"} for n in range(20)])
    decoder().save_pretrained("model")
    tokenizer().save_pretrained("model")


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def lean_train(command):
    main(command.split())


def test_sources_of_different_shapes_are_counted_and_mixed(capsys):
    lean_train("sft --data pairs.jsonl *.csv texts.jsonl --columns prompt=ticket --data-weights 2 2 1 --dry-run")
    lines = capsys.readouterr().out.splitlines()
    assert [line.split(" rows,")[0] for line in lines[:3]] == [
        "Data: pairs.jsonl: 30",
        "Data: tickets.csv: 10",
        "Data: texts.jsonl: 40",
    ]
    assert "Held out: 8 of those rows" in lines
    assert "Mixed: *.csv is 40.0% of an epoch: 9 rows x 8" in lines
    assert "Mixed: texts.jsonl is 20.0% of an epoch: 36 rows x 1" in lines


@pytest.mark.parametrize(
    "command",
    ["sft --data pairs.jsonl lines.jsonl", "pretrain_gpt2 --data texts.jsonl lines.jsonl --max-length 8"],
    ids=["sft", "pretrain_gpt2"],
)
def test_a_mix_resumes_to_the_unbroken_run(command):
    command += " --batch-size 25 --eval-rows 2 --data-weights 1 2"
    lean_train(f"{command} --max-steps 6 --output-dir whole")
    lean_train(f"{command} --max-steps 2 --output-dir broken")
    with pytest.raises(SystemExit, match="data_weights was"):
        lean_train(f"{command}.5 --max-steps 6 --output-dir broken")
    lean_train(f"{command} --max-steps 6 --output-dir broken")
    assert_close(load_file("broken/final/model.safetensors"), load_file("whole/final/model.safetensors"), 0)


def test_pretraining_honours_refuses_or_names_other_columns(capsys):
    write("a.jsonl", [{"text": "no", "weight": 0}, {"text": "yes", "weight": 1, "url": "a"}, {"text": None}])
    lean_train("pretrain_gpt2 --data a.jsonl --dry-run")
    assert "  Not used: url\nHeld out: 0 rows\n⟦yes<eos>⟧" in capsys.readouterr().out
    write("a.jsonl", [{"text": "A cat: <image>", "images": ["cat.png"]}])
    with pytest.raises(SystemExit, match=r"Row 0 of a\.jsonl can't be used: the column `images`"):
        lean_train("pretrain_gpt2 --data a.jsonl")


def test_a_bad_row_of_a_stream_is_named_by_its_place_in_the_file():
    write("bad.jsonl", [{"text": {"a": 1} if n == 46 else "Some text."} for n in range(100)])
    with pytest.raises(SystemExit, match=r"Row 46 of bad\.jsonl can't be used"):
        lean_train("pretrain_gpt2 --data lines.jsonl bad.jsonl")


def test_evaluation_files_need_not_have_every_column(capsys):
    write("more.jsonl", [{"ticket": "t", "completion": "r"}])
    lean_train("sft --data tickets.csv --eval-data pairs.jsonl more.jsonl --columns prompt=ticket --dry-run")
    shown = capsys.readouterr().out
    assert "Held out: pairs.jsonl: 30 rows" in shown and "Held out: more.jsonl: 1 rows" in shown


def test_a_reward_that_raises_names_the_row_in_its_file():
    Path("mine.py").write_text("def picky(answer):\n    return [1 / (gold != 'r7') for gold in answer]\n")
    flags = "--columns prompt=ticket --eval-rows 0 --batch-size 64 --reward mine.py:picky"
    with pytest.raises(SystemExit, match=r"row 7 of tickets\.csv"):
        lean_train(f"{GRPO} --data pairs.jsonl tickets.csv {flags}")


def test_grpo_reads_nested_answers_from_sources_of_different_shapes():
    question = [{"role": "user", "content": "Two?"}]
    write("nested.jsonl", [{"prompt": question, "meta": {"result": 2}, "level": 0.3}])
    write("gsm.jsonl", [{"question": "One?", "answer": "#### 1", "level": "easy"}])
    lean_train(f"{GRPO} --data nested.jsonl gsm.jsonl --columns answer=meta.result")
    seen = {
        (line["prompt"][0]["content"][:4], line["columns"]["answer"], line["columns"]["level"])
        for line in map(json.loads, Path("out/completions.jsonl").read_text().splitlines())
    }
    assert seen == {("Two?", 2, 0.3), ("One?", "#### 1", "easy")}


def test_an_agent_gets_the_files_own_columns_and_its_result_is_the_reward():
    Path("mine.py").write_text(
        "async def agent(policy, row):\n"
        "    await policy.chat([{'role': 'user', 'content': row['question']}])\n"
        "    return row['points']\n"
    )
    write("quiz.jsonl", [{"question": "One?", "points": 1}, {"question": "Two?", "points": 4}])
    lean_train(f"{GRPO} --data quiz.jsonl --agent mine.py:agent")
    record = json.loads(Path("out/metrics.jsonl").read_text().splitlines()[-1])
    assert record["reward"] == 2.5
    assert "reward/answer_reward" not in record


def test_an_agent_on_the_built_in_task_gets_no_turn_limit_and_no_kl_term():
    Path("mine.py").write_text(
        "async def agent(policy, row):\n"
        "    messages = []\n"
        "    for _ in range(3):\n"
        "        messages += row['prompt']\n"
        "        messages.append(await policy.chat(messages))\n"
        "    return len(messages)\n"
    )
    lean_train("grpo_tools --agent mine.py:agent --max-steps 1 --batch-size 1 --eval-rows 0 --output-dir out")
    record = json.loads(Path("out/metrics.jsonl").read_text().splitlines()[-1])
    assert record["reward"] == 6 and "kl" not in record


def test_a_renamed_copy_has_its_own_folder():
    lean_train("--copy sft")
    Path("sft.py").rename("mine.py")
    lean_train("mine.py --data pairs.jsonl")
    assert Path("runs/mine/built-in-pairs/final").is_dir()


@pytest.mark.parametrize("source", ["a.jinja", "a.JSON", "donor"])
def test_a_chat_template_is_used_and_exported(source, capsys):
    Path("a.jinja").write_text(THINKING)
    write("a.JSON", [{"chat_template": THINKING}])
    donor = builtin.character_tokenizer("abc")
    donor.chat_template = THINKING
    donor.save_pretrained("donor")
    command = (
        f"sft --model model --data pairs.jsonl --chat-template {source} --template-arguments enable_thinking=False"
    )
    lean_train(f"{command} --dry-run")
    assert "(no thinking)[user]p0<eos>[assistant]⟦c0<eos>⟧" in capsys.readouterr().out
    lean_train(f"{command} --output-dir out")
    exported = transformers.AutoTokenizer.from_pretrained("out/final")
    assert (exported.chat_template, len(exported)) == (THINKING, len(tokenizer()))


def test_dpo_takes_several_sources_and_a_chat_template(capsys):
    Path("a.jinja").write_text(THINKING)
    Path("votes.csv").write_text("prompt,good,rejected\nWhy?,So.,No.\n")
    sides = {side: [{"role": "user", "content": "A"}, {"role": "assistant", "content": side}] for side in SIDES}
    write("chats.jsonl", [sides])
    command = "dpo --model model --data votes.csv chats.jsonl --columns chosen=good --chat-template a.jinja"
    lean_train(f"{command} --template-arguments enable_thinking=false --dry-run")
    shown = capsys.readouterr().out
    assert "Data: chats.jsonl: 1 rows" in shown
    assert "Chosen:\n(no thinking)[user]Why?<eos>[assistant]⟦So.<eos>⟧" in shown
    lean_train(f"{command} --output-dir out")
    assert transformers.AutoTokenizer.from_pretrained("out/final").chat_template == THINKING


def test_pretraining_blocks_are_as_long_as_rope_scaling_allows(capsys):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 1e4}
    transformers.Qwen3Config(max_position_embeddings=16, rope_parameters=rope).save_pretrained("model")
    lean_train("pretrain_gpt2 --model model --data texts.jsonl --dry-run")
    assert "rows of 64 tokens" in capsys.readouterr().out


def test_grpo_samples_from_prompts_in_the_given_template(monkeypatch):
    from lean_trainer.sampling import LocalSampler

    prompts, sample = [], LocalSampler.sample
    monkeypatch.setattr(
        LocalSampler, "sample", lambda self, ids, *rest: prompts.extend(ids) or sample(self, ids, *rest)
    )
    Path("a.jinja").write_text(THINKING)
    flags = "--eval-rows 0 --chat-template a.jinja --template-arguments enable_thinking=false"
    lean_train(f"{GRPO} --data pairs.jsonl {flags}")
    assert {tokenizer().decode(ids)[:20] for ids in prompts} == {"(no thinking)[user]p"}
    assert transformers.AutoTokenizer.from_pretrained("out/final").chat_template == THINKING
    Path("a.jinja").write_text(f"Edited. {THINKING}")
    with pytest.raises(SystemExit, match="other settings: chat_template_hash was"):
        lean_train(f"{GRPO} --data pairs.jsonl {flags}")


def test_escapes_in_rows_and_file_names_are_shown_escaped(capsys):
    write("a\x1b[2J.jsonl", [{"question": "Why\x1b[2J?", "answer": "1\x9b", "\x1b[2J": 1}] * 10)
    for command in (
        f"{GRPO} --data a*.jsonl pairs.jsonl --eval-data a*.jsonl",
        "sft --data a*.jsonl pairs.jsonl --dry-run",
    ):
        lean_train(command)
        shown = capsys.readouterr().out
        assert r"Why\x1b[2J?" in shown
        assert r"a\x1b[2J.jsonl" in shown
        assert not {"\x1b", "\x9b"} & set(shown)


@pytest.mark.parametrize("recipe", ["sft", "dpo", "seq2seq", "pretrain_gpt2", "grpo_qwen", "grpo_tools"])
def test_a_revision_reaches_every_load(recipe, monkeypatch):
    """The Hub's cache holds the model under the tag v1 only, so a load of any other revision fails."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").resolve()))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    cached, commit, text = Path("hub/models--a--b"), "a" * 40, tokenizer()
    text.chat_template = "{{ tools | tojson if tools }}" + TEMPLATE + "{# <tool_call> #}"
    for part in (builtin.small_bert_to_bert(text, 0) if recipe == "seq2seq" else decoder(), text):
        part.save_pretrained(cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/v1").write_text(commit)
    rows = {"dpo": {"prompt": "a", "chosen": "b", "rejected": "c"}, "seq2seq": {"source": "a", "target": "b"}}
    write("rows.jsonl", [rows.get(recipe, {"prompt": "a", "answer": "1"} if "grpo" in recipe else {"text": "ab"})])
    flags = "--max-new-tokens 1 --group-size 2" if "grpo" in recipe else ""
    flags += " --dry-run" if recipe == "grpo_tools" else ""  # this template can't show a call
    with pytest.raises(SystemExit, match="Can't load"):
        lean_train(f"{recipe} --model a/b --data rows.jsonl {flags}")
    lean_train(f"{recipe} --model a/b --revision v1 --data rows.jsonl {flags}")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("sft --data", "--data needs a file"),
        ("sft --data=", "--data needs a file"),
        ("sft --model=", "--model needs a Hub id"),
        ("sft --data pairs.jsonl lines.jsonl --data-weights 1", "has 1 values, and --data has 2"),
        ("sft --data-weights 1", "has 1 values, and --data has 0"),
        ("sft --data pairs.jsonl lines.jsonl --data-weights 1 0", "above 0"),
        ("sft --data pairs.jsonl lines.jsonl --data-weights 1 nan", "above 0"),
        ("sft --data pairs.jsonl tickets.csv", r"In tickets\.csv: "),
        ("sft --columns prompt=ticket", "--data, which isn't given"),
        ("sft --revision v1", "needs a --model on the Hub"),
        ("pretrain_gpt2 --model model --revision v1", "needs a --model on the Hub"),
        ("sft --chat-template missing.jinja", r"can't read missing\.jinja"),
        ("sft --chat-template tickets.csv", "has no chat template"),
        ("sft --chat-template model/config.json", "has no chat template"),
        ("sft --chat-template broken.jinja", r"broken\.jinja, line 2"),
        ("sft --template-arguments enable_thinking", "takes pairs"),
        ("sft --template-arguments enable_thinking=false", "enable_thinking"),
        ("sft --template-arguments add_generation_prompt=true", "add_generation_prompt"),
        ("grpo_qwen --chat-template a.jinja", "--chat-template needs --model and --data"),
        ("grpo_qwen --eval-data pairs.jsonl", "--eval-data needs --data"),
        ("grpo_qwen --reward-label GOOD", "label of --reward-model"),
        ("grpo_qwen --agent=", "--agent is empty"),
        (f"{GRPO} --data pairs.jsonl --agent a.py:f --instruction Hurry", "--instruction can't go with --agent"),
    ],
)
def test_a_flag_that_cannot_work_is_refused(command, message):
    Path("a.jinja").write_text(TEMPLATE)
    Path("broken.jinja").write_text("{{ messages }}\n{% endfor %}")
    with pytest.raises(SystemExit, match=message):
        lean_train(command)


@pytest.mark.parametrize(
    "command",
    [
        "seq2seq --chat-template a.jinja",
        "pretrain_gpt2 --template-arguments a=1",
        "pretrain_gpt2 --merge-lora",
        "dpo --lora-dropout 0.1",
        "grpo_qwen --lora-dropout 0.1",
        "grpo_tools --max-length 8",
    ],
)
def test_a_recipe_has_no_flag_that_it_would_ignore(command):
    with pytest.raises(SystemExit, match=f"has no setting {command.split()[1]}"):
        lean_train(command)
