"""The built-in answer rewards. The outputs and their scores are model-labelled."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from lean_trainer.rl.answers import answer_reward, format_reward, math_worker
from lean_trainer.rl.answers.final_answer import MAX_REPLY
from lean_trainer.rl.answers.math_worker import WORKER, MathWorker

INSTRUCTION = "Reason step by step, then end with a line of the form '#### <answer>'."
TOWER = "9^{9^{9^9}}"

# Each row is a gold, the outputs that are right, and the outputs that are wrong.
PLAIN = [
    (
        "72",
        [
            "48 + 24 = 72\n#### 72",
            "#### 48 + 24 = 72",
            "#### x = 72",
            r"\boxed{72} clips in 2 months",
            "#### 72 clips in 2 months",
            "#### Natalia sold 72 clips.",
            "#### **72**",
            "**#### 72**",
            "#### Answer: 72",
            "#### <72>",
            "#### <answer>72</answer>",
            "<answer>72</answer>",
            "####\n72",
            "#### 72.00",
            "#### 72%",
            "#### €72",
            "#### 72km",
            "#### 72 logs",
            "So he earns $72 a week.",
            "#### $72/hour",
            "#### 72 cm^2",
            "#### 72°",
            r"He gave \boxed{72} wrong answers.",
            "#### 72 square feet",
            "#### 72 more red t-shirts than Tom",
            "#### 72 students did not pass",
            "#### 72 is the answer",
            "#### a total of about USD 72",
            "#### 72 (48 + 24)",
            "#### in 72 minutes",
            "#### 72<|END_RESPONSE|>",
            "So it will take him 72 minutes to finish.",
            "She must pay the owner $72 in total.",
            "That leaves 72 eggs, which is a lot.",
            "The number not sold is 72.",
            "#### 72\nI hope that helps with all 3 parts!",
            r"$\boxed{\$72}$",
            r"\[ \boxed{72 \text{ clips}} \]",
            r"#### \boxed{\textbf{72}}",
            "#### Step 1\n48 / 2 = 24\n#### Step 2\n\\boxed{72}",
            "#### Calculation\n48 + 24 = 72",
            "#### Final Answer\n\\[\n\\boxed{72}\n\\]",
            "So \\boxed{72}.\n#### 72 clips",
            "I get \\boxed{70}. That forgot two clips, so it is \\boxed{72}.",
            "<think>70 or 71?\n#### 70</think>\n#### 72",
            "It may be 70.</think>So 72.",
            "She sold 48 in April and 24 in May, so 72 clips in all.",
            "The answer is 72 clips in 2 months.",
            "The answer is 72!",
            "The answer is found by adding 48 and 24, which gives 72.",
            "In total she earns $72 (wow).",
            "Together that makes **72**.",
            "48 + 24 = 72",
            r"The number of red or blue balls is \boxed{72}.",
        ],
        [
            "#### 72 or 73 or 74",
            "#### 71 or 72",
            "#### 72 (or 73)",
            "#### 72 clips, maybe 73",
            "#### 72 clips, 73 clips",
            "#### 72 73",
            "#### 72\n73\n74",
            "#### 72 out of 73",
            "#### 72 over 73",
            "#### x = 71, x = 72",
            "#### not 72",
            "#### at least 72",
            "#### 72 or more",
            "#### negative 72",
            "#### 72 hours 30 minutes",
            "#### 72 = 73",
            "#### 72\nor maybe 73",
            "#### 72\nWait, it is 73.",
            "#### 71\n#### 72",
            "#### 720",
            "#### 7.2",
            "#### -72",
            "It is 72.\n#### unknown",
            r"\boxed{71} or \boxed{72}",
            r"\boxed{72} or 73",
            r"\boxed{71}, \boxed{72}",
            r"It is not \boxed{72}",
            r"So we get \boxed{72",
            "It is either 71 or 72.",
            "It lies between 70 and 72.",
            "Some guesses: 70, 71, 72",
            "<think>48 + 24 = 72",
            "<think>\n#### 72",
            "<think>\\boxed{72}</think>",
            "<think>It is 72.</think>I can't tell.",
            "#### <answer>",
            "",
        ],
    ),
    (
        "2",
        ["#### 2."],
        [
            "#### Step 2\n\\boxed{72}",
            "First halve it.\n#### Step 2",
            "#### 2. Add the months\nThat gives 72.",
            "### Step 2: add them",
            "1. Halve it.\n2. Add them",
            r"\boxed{72} clips in 2 months",
        ],
    ),
    (-3, ["#### \u22123", "#### -$3", "It falls to \u22123.", "It is -$3."], ["#### 3", "It is 3."]),
    ("1,200", ["#### 1200", "#### $1,200.00", r"\boxed{1{,}200}", r"\boxed{1\,200}", r"\boxed{1,\!200}"], ["#### 1.2"]),
    ("25%", ["#### 25", "#### 0.25", r"\boxed{25\%}", "#### 25 percent"], ["#### 0.25%", "#### 2500"]),
    (0.25, ["#### .25", "#### 25%"], ["#### 25"]),
    (1e-07, ["#### 0.0000001"], ["#### 0.0000002", "#### 0"]),
    (10**30, [f"#### {10**30}"], [f"#### {10**30 + 1}"]),
    (0, ["#### 0.0"], ["####"]),
    ("5 cm", ["#### 5", "#### 5 cm", "#### 5 centimeters"], ["#### 5 km"]),
    (r"Since $2 + 2 = 4$, we get $\boxed{4}$.", ["#### 4"], ["#### 2"]),
    ("She has 3 + 4 = <<3+4=7>>7.\n#### 7", ["#### 7"], ["#### 3"]),
    (
        "Paris",
        [
            "#### paris.",
            "Paris",
            "#### **Paris**",
            r"\boxed{\text{Paris}}",
            "The answer is Paris.",
            "#### Paris\nAll 2",
        ],
        ["#### Paris or Lyon", "#### Lyon\n#### Paris", "#### not Paris", "#### pairs", "<think>#### Paris"],
    ),
    ("no", ["#### No!"], ["#### on"]),
    ("B", ["#### (B)", r"\boxed{B}"], ["#### A or B"]),
    (True, ["#### true"], ["#### false"]),
    ("Apollo 11", ["#### Apollo 11"], ["#### Gemini 11"]),
    ("2:30", ["#### 2:30"], ["#### 1:15"]),
]
FORMULAS = [
    (
        r"\sqrt{9}",
        ["#### 3", r"\boxed{\sqrt{9}}"],
        ["#### 3/4", "#### 3x", r"#### 3\pi", "#### 3 million", "#### 3, 4"],
    ),
    (
        "4",
        ["#### 2**2 = 4", "#### 4 = 2 + 2"],
        ["It is 3/4.", r"So $\frac{3}{4}$.", "That is 2^4", "#### 4 squared", "#### 4 fifths"],
    ),
    ("5", [], [r"\boxed{2(3)}", r"\boxed{5!}", "#### x > 5", "Hence x < 5", "It is 5 million."]),
    (
        r"\frac{1}{2}",
        [
            r"\boxed{\frac{1}{2}}",
            "#### 0.5",
            "#### 1/2 cup",
            r"\boxed{\dfrac12}",
            "#### 50%",
            r"So it is $\frac{1}{2}$.",
        ],
        ["#### 1", "#### 2", "#### 1/2 or 1/3"],
    ),
    ("1/3", ["#### 0.333333"], ["#### 0.33"]),
    (2.5, ["#### 2 1/2", r"\boxed{2\frac{1}{2}}"], ["#### 1/2"]),
    (1_200_000, ["#### $1.2 million", "#### 1.2 \u00d7 10^6"], ["#### 1.2"]),
    ("10^{-8}", ["#### 0.00000001"], ["#### 0.00000002"]),
    ("x^2 + 2x + 1", ["#### (x+1)^2"], ["#### (x-1)^2"]),
    ("5x", ["#### 5x", r"\boxed{5 \cdot x}", "#### 2x + 3x = 5x"], ["#### 2x + 3x", "#### twice 5x"]),
    (r"\frac{\pi}{2}", [r"\boxed{\frac{1}{2}\pi}", "#### pi/2 radians", "#### 0.5π"], [r"#### \pi/4 + \pi/4"]),
    (r"\frac{\sqrt{2}}{2}", [r"\boxed{\frac{1}{\sqrt{2}}}", r"So it is $\sqrt{2}/2$."], [r"It is not $\sqrt{2}/2$."]),
    (r"\frac{1+\sqrt{5}}{2}", [r"\boxed{\frac12 + \frac{\sqrt5}{2}}"], [r"\boxed{\frac{1+\sqrt{2+3}}{2}}"]),
    ("3c", [r"#### c \cdot 3"], ["#### 3"]),
    ("2^{10}", ["#### 1024"], ["#### 512 + 512"]),
    ("(3, -2)", [r"\boxed{\left(3,-2\right)}", "#### (x, y) = (3, -2)"], ["#### (1 + 2, -2)", "#### (-2, 3)"]),
    ("y = 2x - 3", ["#### y = -3 + 2x", "#### y=2x-3"], ["#### y = 2x + 3"]),
    ("x > 5", ["#### x>5", "#### 5 < x"], ["#### x < 5"]),
    ("3 - 4i", ["#### -4i + 3"], ["#### 3 + 4i"]),
    (r"(-\infty, 0) \cup (1, \infty)", [r"\boxed{(1,\infty)\cup(-\infty,0)}"], [r"\boxed{(1,\infty)}"]),
    (r"3\sqrt{2} \text{ cm}", [r"\boxed{3\sqrt2}", "#### 3√2 centimeters"], ["#### 3√2 km"]),
    ("x = 5", ["#### 5"], ["#### y = 5"]),
    (r"2\sqrt{2}\pi", ["#### √8 π", "#### sqrt(8)*pi"], ["#### 2"]),
    ("2, 3", ["#### 3, 2", "#### 2 and 3", r"\boxed{2} and \boxed{3}"], ["#### 2", "#### 2, 3, 4"]),
    ("[0, 1)", [r"\boxed{\left[0,1\right)}"], ["#### [0, 1]"]),
    (r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", [r"\boxed{\begin{pmatrix}1\\2\end{pmatrix}}"], ["#### 2"]),
]


def cases(table):
    return [
        (gold, text, score)
        for gold, right, wrong in table
        for score, texts in ((1, right), (0, wrong))
        for text in texts
    ]


@pytest.fixture
def worker():
    worker = MathWorker()
    yield worker
    worker.stop()


@pytest.mark.parametrize(("gold", "text", "score"), cases(PLAIN))
def test_numbers_and_words_are_judged_without_the_worker(gold, text, score, monkeypatch):
    monkeypatch.setattr("lean_trainer.rl.answers.equivalent", None)
    assert answer_reward([text], [gold]) == [score]


@pytest.mark.parametrize(("gold", "text", "score"), cases(FORMULAS))
def test_formulas_are_compared_by_value(gold, text, score):
    assert answer_reward([text], [gold]) == [score]


@pytest.mark.parametrize(
    ("text", "answer", "rewards"),
    [
        ("3 + 4\n#### 1,200", "so\n#### 1200", (1, 1)),
        ("#### $7.00 for 2 days", 7, (1, 1)),
        ("#### 7\nor maybe 8", "8", (0, 0.5)),
        ("It is 10-3", "3", (0, 0)),
        ("It is -3.", "3", (0, 0)),
        ("#### Paris.", "paris", (1, 1)),
        ("", "1", (0, 0)),
        ("#### 6\n#### 7", "7", (0, 0.5)),
        ("#### Step 1\nAdd.\n#### 7", "7", (1, 1)),
        ("<think>#### 6</think>#### 7\n", "7", (1, 1)),
        ("It is 7.", None, (None, 0)),
    ],
)
def test_answer_and_format_rewards(text, answer, rewards):
    assert (*answer_reward([text], [answer]), *format_reward([[{"role": "assistant", "content": text}]])) == rewards


@pytest.mark.parametrize(
    "text",
    ["#####", "##### 7", "#### ####", "#### <answer>", "#### [your answer]", "#### ...", "#### Step 2", INSTRUCTION],
)
def test_a_mark_without_an_answer_earns_nothing(text):
    assert format_reward([text, f"<think>{text}\n#### 7"]) == [0, 0]


@pytest.mark.parametrize(
    ("text", "score"),
    [
        ("She has 20 bars.\n\nStep 8: Calculate the total number of", 0),
        ("She has 20 bars.\n\nStep 8: Calculate the total.", 0),
        ("She has 20 bars. Then she gives half of them to", 0),
        ("Step 8: So she has 20 bars", 1),
        ("She has 20 bars.\nI hope that this helps!", 1),
    ],
)
def test_an_unmarked_number_counts_only_if_the_working_ends_there(text, score):
    assert answer_reward([text], ["20"]) == [score]


@pytest.mark.parametrize("text", ["Then end with '#### <answer>', which is the last number.", "So:\n#### #12#####"])
def test_a_quoted_instruction_or_a_run_of_hashes_is_no_answer_line(text):
    assert format_reward([text]) == [0]


def test_a_gold_that_is_no_formula_is_compared_as_text():
    assert answer_reward([r"#### \frac{7}{", "#### 7"], [r"\frac{7}{"] * 2) == [1, 0]


def test_a_completion_is_never_run(tmp_path):
    code = f"open({str(tmp_path / 'marker')!r}, 'w')"
    texts = [code, rf"\text{{{code}}} + 1", rf"\gcd({code}, 2)", rf"\begin{{pmatrix}}{code}\end{{pmatrix}}"]
    assert answer_reward([f"#### {text}" for text in texts], ["x/2"] * 4) == [0] * 4
    assert not any(WORKER.compare("1/2", text) for text in texts)
    # Even if a later latex2sympy hands such text to sympy, the worker has no way to run it.
    script = f"""
import contextlib, runpy, sympy
runpy.run_path({math_worker.__file__!r})["_remove_eval"]()
for read in (sympy.sympify, sympy.Number, sympy.parse_expr):
    with contextlib.suppress(Exception):
        read({code!r})
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "piece",
    [
        "9",
        " ",
        "\n",
        "*",
        "#",
        "#### ",
        "#### 1\n",
        "1,",
        ",111",
        "a ",
        "{",
        r"\boxed{",
        r"\boxed{1}",
        "answer is ",
        "or ",
    ],
)
def test_long_texts_score_0(piece):
    """A pattern that takes more than linear time would never finish."""
    texts = [
        f"{start}{piece * (size // len(piece))}x" for start in ("", "#### ") for size in (MAX_REPLY - 9, 3_000_000)
    ]
    assert answer_reward(texts, ["72"] * 4) == [0] * 4
    assert format_reward(texts, ["72"] * 4) == [0, 0, 0, 0]


def test_ambiguous_words_are_not_tried_in_every_split():
    """A pattern that backtracks through these would take minutes."""
    texts = ["#### " + "a total sum of " * 19 + "x 72", "\\boxed{71} or" + "'" * 78]
    assert answer_reward(texts * 500, ["72"] * 1000) == [0] * 1000


@pytest.mark.slow
def test_slow_comparisons_score_0_from_several_threads(monkeypatch):
    monkeypatch.setattr(math_worker, "CPU_SECONDS", 0.4)  # less than the worker takes to start
    answers = [TOWER, "1 + x", "2 + x", "(10^{10})!", "(x) + 1", "(" * 100 + "x" + ")" * 100]
    with ThreadPoolExecutor(6) as threads:
        scores = threads.map(lambda answer: answer_reward([f"#### {answer}"], ["x + 1"])[0], answers)
    assert list(scores) == [0, 1, 0, 0, 1, 0]


def test_the_worker_is_small_and_bounded():
    assert WORKER.compare("1/2", "0.5")
    process = psutil.Process(WORKER.process.pid)
    assert process.rlimit(psutil.RLIMIT_DATA)[0] == math_worker.MEMORY_BYTES
    assert not any("torch" in region.path for region in process.memory_maps())


def test_a_worker_that_cannot_start_is_an_error(worker, tmp_path, monkeypatch):
    (tmp_path / "sympy.py").write_text("raise ImportError('a broken install')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(RuntimeError, match=r"did not start.*a broken install"):
        worker.compare("1/2", "0.5")


@pytest.mark.slow
def test_the_worker_serves_a_daemon_survives_ctrl_c_and_ends_with_its_parent():
    script = f"""
import multiprocessing, os, runpy, signal, sys
module = runpy.run_path({math_worker.__file__!r})
worker = module["WORKER"]
assert "sympy" not in sys.modules

def work():
    assert worker.compare("1/2", "0.5")
    first = worker.process.pid
    os.killpg(0, signal.SIGINT)
    assert worker.compare("1/4", "0.25") and worker.process.pid == first
    worker.process.stdin.write(b'["1", "{TOWER}", 0.3]\\n')
    os.kill(os.getpid(), signal.SIGKILL)

signal.signal(signal.SIGINT, lambda *_: None)
daemon = multiprocessing.get_context("fork").Process(target=work, daemon=True)
daemon.start()
daemon.join()
print(daemon.exitcode)
"""
    # The worker holds stderr open, so this returns only when the worker has ended too.
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, start_new_session=True, timeout=60)
    assert (int(result.stdout), result.stderr) == (-signal.SIGKILL, b"")


def test_a_worker_that_died_while_idle_is_replaced():
    assert WORKER.compare("1/2", "0.5")
    os.kill(WORKER.process.pid, signal.SIGKILL)
    WORKER.process.wait()
    assert WORKER.compare("1/2", "0.5")
