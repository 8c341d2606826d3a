"""The manual's samples and commands run, its links lead somewhere, and it stays short.

Each page runs in a folder of its own. The models and datasets that it names are tiny local folders of the same names.
"""

import csv
import json
import re
import runpy
import shlex
from contextlib import ExitStack
from unittest import mock

import fake_vllm
import pytest
import reference
import torch
import transformers
from command import run
from helpers import Regressor, regression_rows
from ranks import run_ranks
from reference import ROOT
from safetensors.torch import load_file

from lean_trainer import TrainConfig, Trainer, builtin
from lean_trainer.builtin.calculator import calculator_tokenizer

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), ROOT / "benchmarks/README.md"]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
CHAT_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen2.5-0.5B-Instruct", "Qwen/Qwen2.5-7B-Instruct")
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def write_models(folder):
    def save(name, model, tokenizer):
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)

    chat, plain = builtin.byte_tokenizer(), builtin.byte_tokenizer()
    chat.chat_template, plain.chat_template = calculator_tokenizer().chat_template, None
    model = builtin.small_qwen3(chat, seed=0)
    with torch.no_grad():  # EOS is then likely at every position, so replies are short
        model.model.embed_tokens.weight[:, 0] = 1
        model.lm_head.weight[chat.eos_token_id, 0] = 0.6
    for name in CHAT_MODELS:
        save(name, model, chat)
    save("openai-community/gpt2", transformers.GPT2LMHeadModel(builtin.small_gpt2_config(plain)), plain)
    save("google-t5/t5-small", builtin.small_bert_to_bert(plain, seed=0), plain)
    shape = {"vocab_size": len(plain), "dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2}
    config = transformers.DistilBertConfig(**shape, id2label={0: "NEGATIVE", 1: "POSITIVE"})
    save(CLASSIFIER, transformers.DistilBertForSequenceClassification(config), plain)


def write_data(folder):
    def jsonl(name, rows):
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))

    sums = [(f"What is {n} + 2?", str(n + 2)) for n in range(24)]
    (folder / "openai/gsm8k").mkdir(parents=True)
    jsonl("openai/gsm8k/train.jsonl", [{"question": q, "answer": f"Add.\n#### {a}"} for q, a in sums[:20]])
    jsonl("openai/gsm8k/test.jsonl", [{"question": q, "answer": f"Add.\n#### {a}"} for q, a in sums[20:]])
    chats = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in sums]
    jsonl("chats.jsonl", [{"messages": chat} for chat in chats])
    jsonl("pairs.jsonl", [{"prompt": q, "chosen": a, "rejected": "No."} for q, a in sums])
    with (folder / "tickets.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("ticket", "reply"), *((f"Order {n} is late.", "Thank you.") for n in range(24))])
    (folder / "openings.txt").write_text("".join(f"Film {n} was\n" for n in range(24)))
    (folder / "corpus.txt").write_text("\n".join(row["text"] for row in builtin.sentences()[:100]))
    (folder / "zero2.json").write_text('{"zero_optimization": {"stage": 2}, "train_batch_size": "auto"}')
    (folder / "accelerate.yaml").write_text("distributed_type: 'NO'\nnum_processes: 1\nuse_cpu: true\n")


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand_ins")
    write_models(folder)
    write_data(folder)
    return folder


@pytest.fixture
def folder(stand_ins, tmp_path, monkeypatch):
    for path in stand_ins.iterdir():
        (tmp_path / path.name).symlink_to(path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # so that the folder which loading a user's file adds is removed afterwards
    return tmp_path


def one_step_only():
    """A trainer stops after a step. An agent that raises only loses its episode, so that is checked too."""
    fit = Trainer.fit

    def stop(trainer, record):
        assert not record.get("lost_episodes")
        if record["step"]:
            trainer.stop()

    def short_fit(trainer):
        trainer.callbacks.append(stop)
        return fit(trainer)

    return mock.patch.object(Trainer, "fit", short_fit)


def on_a_rank(words):
    with one_step_only():
        run(words)


def run_command(words):
    with ExitStack() as stack:
        if "--sampler-url" in words:
            stack.enter_context(mock.patch.object(fake_vllm, "MAX_LENGTH", 2048))
            server = fake_vllm.FakeServer(words[words.index("--model") + 1]).start()
            stack.callback(server.kill)
            words[words.index("--sampler-url") + 1] = server.url
        arguments = words[words.index("lean-train") + 1 :]
        if arguments[0].startswith("grpo"):
            arguments += ["--group-size", "2", "--max-new-tokens", "8"]
        if "torchrun" in words:
            run_ranks(2 * int(words[words.index("--nnodes") + 1]), on_a_rank, arguments)
        elif "--nproc" in words and "--dry-run" not in words:
            run_ranks(int(words[words.index("--nproc") + 1]), on_a_rank, arguments)
        else:
            try:
                run(arguments)
            except SystemExit as ending:  # as after --help
                assert not ending.code, f"{shlex.join(words)}: {ending.code}"


def commands(block):
    return [shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines()]


def follow(page, folder):
    """Do what the page says, in its order. A sample that starts with `# name.py` is saved under that name."""
    for number, (language, block) in enumerate(BLOCK.findall(read(page))):
        if language == "python":
            named = re.match(r"# (\w+\.py)\n", block)
            path = folder / (named[1] if named else f"sample_{number}.py")
            path.write_text(block, encoding="utf-8")
            runpy.run_path(str(path), run_name="__main__")
        elif language == "sh":
            for words in commands(block):
                if "lean-train" in words:
                    run_command(words)


FOLLOWED = {
    "README.md": ["runs/brief/final"],
    "docs/training.md": ["runs/sft/final", "runs/grpo/final", "runs/slower/final", "sft.py"],
    "docs/data.md": [],
    "docs/grpo.md": ["runs/gsm8k/final", "runs/retry/final", "runs/plan/final", "runs/client/final"],
    "docs/runs.md": ["runs/a/best", "runs/b/checkpoints/step-000002", "runs/c/final/adapter_config.json"],
    "docs/scaling.md": ["runs/zero/final", "runs/big/final"],
    "docs/architecture.md": [],
}
WITH_RANKS = ("docs/runs.md", "docs/scaling.md")


@pytest.mark.parametrize(
    "page", [pytest.param(page, marks=[pytest.mark.slow] if page in WITH_RANKS else []) for page in FOLLOWED]
)
def test_a_page_can_be_followed(page, folder):
    with one_step_only():
        follow(page, folder)
    assert [name for name in FOLLOWED[page] if not (folder / name).exists()] == []


def test_the_python_page_can_be_followed_to_its_end(folder):
    follow("docs/python.md", folder)
    assert load_file("runs/line/final/model.safetensors")["weight"].item() == pytest.approx(2, abs=0.05)
    assert (folder / "runs/by_hand/model.safetensors").exists()

    # Its callback stops a run whose held-out loss only rises.
    sample = runpy.run_path("early_stopping.py")
    sample["losses"].clear()
    rows = regression_rows(16)
    data = {"train_data": rows, "eval_data": [row | {"y": -row["y"]} for row in rows]}
    config = TrainConfig(lr=0.05, max_steps=200, eval_every=2)
    last = Trainer(Regressor(), config, callbacks=[sample["stop_early"]], **data).fit()
    assert last["step"] == 2 * (sample["losses"].index(min(sample["losses"])) + 3) < 200


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_no_sample_is_passed_over(page):
    is_followed = str(page.relative_to(ROOT)) in (*FOLLOWED, "docs/python.md")
    for language, block in BLOCK.findall(read(page)):
        assert language in ("sh", "text") or (language == "python" and is_followed)
        for words in filter(None, commands(block) if language == "sh" else []):
            if words[0] == "make":
                assert re.search(rf"^{words[1]}:", read("Makefile"), re.M)
            elif "lean-train" in words:
                assert is_followed
            else:  # CI itself, a vLLM server, or the lines of a Slurm script
                assert re.match(r"\.ci/run|export |first=|.* vllm serve ", " ".join(words))


def test_the_flags_in_the_text_exist(capsys):
    for recipe in ("sft", "dpo", "grpo_qwen"):
        run_command(["lean-train", recipe, "--help-all"])
    vllm = ("--enable-lora", "--max-lora-rank", "--data-parallel-size")
    known = {*re.findall(r"--[a-z-]+", capsys.readouterr().out), *vllm}
    text = "".join(BLOCK.sub("", read(page)) for page in ROOT.glob("docs/*.md") if page.name != "reference.md")
    named = set(re.findall(r"[` ](--[a-z][a-z-]+)", text))
    assert len(named) > 40 and named - known == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", read(page))):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", BLOCK.sub("", read(target)), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings]


def test_the_code_names_no_page_that_is_gone():
    files = [
        path for name in ("lean_trainer", "tests", "examples", "benchmarks") for path in ROOT.glob(f"{name}/**/*.py")
    ]
    named = {name for path in files for name in re.findall(r"docs/[\w-]+\.md", read(path))}
    assert len(named) > 5 and {name for name in named if not (ROOT / name).exists()} == set()


def test_the_manual_is_short():
    pages = [page for page in ROOT.glob("docs/*.md") if page.name != "architecture.md"]
    assert len(read("README.md").split()) <= 500
    assert sum(len(read(page).split()) for page in ["README.md", *pages]) <= 9000
    assert [page.name for page in pages if f"(docs/{page.name})" not in read("README.md")] == []


def test_the_reference_describes_every_public_name():
    names = {name: value for members in reference.public_names().values() for name, value in members.items()}
    assert len(names) > 80 and [name for name, value in names.items() if not reference.summary(value)] == []
    assert read(reference.PAGE) == reference.page(), "Run: python tests/reference.py"
