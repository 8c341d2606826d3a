"""Rules about the source, and the private names of other libraries that it relies on."""

import ast
import re
from functools import cache
from pathlib import Path

import pytest
import torch
from helpers import (
    assert_close,
    decoder,
    plain_loss,
    randomize,
    token_rows,
    weights,
)

import lean_trainer
from lean_trainer import strategies
from lean_trainer.models.structure import find_blocks
from lean_trainer.runtime import private
from lean_trainer.runtime.private import multiply_all, prepack, prepacked_linear, shallow_replica, softmax_backward

PACKAGE = Path(lean_trainer.__file__).parent


@cache
def nodes_of(path):
    return list(ast.walk(ast.parse(path.read_bytes())))


def nodes_outside(*places):
    for path in PACKAGE.rglob("*.py"):
        if not path.relative_to(PACKAGE).as_posix().startswith(places):
            yield from ((path, node) for node in nodes_of(path))


def test_only_strategies_know_about_ranks():
    used = []
    for path, node in nodes_outside("strategies", "runtime/ranks.py"):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            used += [(path.name, module + alias.name) for alias in node.names]
        elif isinstance(node, ast.Attribute):
            used.append((path.name, ast.unparse(node)))
    assert len(used) > 500
    assert [use for use in used if f"{use[1]}.".startswith(("torch.distributed.", "deepspeed."))] == []


def test_nothing_asks_which_strategy_it_has():
    kinds = set(strategies.__all__) - {"Strategy", "StepResult", "SingleDevice"}
    named = [(path.name, node.id) for path, node in nodes_outside("strategies", "cli") if isinstance(node, ast.Name)]
    assert [use for use in named if use[1] in kinds] == []


# From the top down. Those on one line may import each other.
LAYERS = [
    {"__init__", "recipes", "cli", "builtin"},
    {"rl"},
    {"trainer"},
    {"report", "data"},
    {"sampling"},
    {"learner"},
    {"checkpoint"},
    {"objectives"},
    {"kernels"},
    {"strategies"},
    {"models"},
    {"runtime"},
    {"errors"},
]


def own_imports():
    """(file, module, name) for each of the package's imports of itself."""
    for path, node in nodes_outside():
        file = path.relative_to(PACKAGE).as_posix()
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            if node.module.startswith("lean_trainer"):
                yield from ((file, node.module, alias.name) for alias in node.names)
        elif isinstance(node, ast.Import):
            assert not any(alias.name.startswith("lean_trainer") for alias in node.names), file


def test_imports_point_downward():
    depth = {name: number for number, names in enumerate(LAYERS) for name in names}
    imports = [(file, module) for file, module, _ in own_imports()]
    assert len(imports) > 300
    for file, module in imports:
        assert depth[re.split("[/.]", file)[0]] <= depth[f"{module}.__init__".split(".")[1]], f"{file} imports {module}"


def test_the_architecture_page_names_every_folder():
    page = (PACKAGE.parent / "docs/architecture.md").read_text()
    names = {f"{path.parent.name}/" for path in PACKAGE.glob("*/__init__.py")}
    names |= {path.name for path in PACKAGE.glob("[a-z]*.py")}
    assert len(names) > 14
    assert {name for name in names if f"`{name}`" not in page} == set()


def test_other_libraries_private_names_stay_together():
    def is_private(name):
        return name.startswith("_") and not name.endswith("__") and name != "_"

    own, used = (
        {"_exit", "_replace", "_asdict", "_fields", "_current_frames"},
        [],
    )  # the standard library documents these
    for path, node in nodes_outside("runtime/private.py", "strategies/deepspeed/private.py"):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            own.add(node.name)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self" and isinstance(node.ctx, ast.Store):
            own.add(node.attr)
        elif isinstance(node, ast.Attribute):
            used.append((path.name, node.attr))
        elif isinstance(node, ast.Import | ast.ImportFrom):
            dotted = [getattr(node, "module", ""), *(alias.name for alias in node.names)]
            used += [(path.name, part) for name in dotted for part in name.split(".")]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            used.append((path.name, str(getattr(node.args[1], "value", ""))))
    assert len(used) > 1000
    assert [(file, name) for file, name in used if is_private(name) and name not in own] == []


def test_transformers_names_its_blocks():
    model = decoder("gpt2")
    assert private.block_class_names(model) == {"GPT2Block"}
    assert find_blocks(model) == list(model.transformer.h)


def test_transformers_names_its_attention():
    model = decoder()
    model.set_attn_implementation("eager")
    assert private.attention_name(model) == "eager"


def test_transformers_converts_weights_to_their_stored_form(tmp_path):
    from safetensors.torch import load_file

    model = decoder("qwen3_moe")
    model.save_pretrained(tmp_path)
    assert_close(private.to_stored_form(model, weights(model)), load_file(tmp_path / "model.safetensors"), 0)


def test_transformers_names_the_tensors_that_it_skips_on_loading():
    assert private.ignored_on_loading(decoder("qwen3_5_text")) >= {r"^mtp.*"}


def test_a_file_that_a_model_lacks_is_no_error(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    assert private.optional_file(tmp_path, "config.json") == str(tmp_path / "config.json")
    assert private.optional_file(tmp_path, "processor_config.json") is None


def test_a_compiled_chat_template_renders_in_a_sandbox():
    assert private.compiled_chat_template("{{ value | tojson }}").render(value=["é"]) == '["é"]'
    with pytest.raises(Exception, match="unsafe"):
        private.compiled_chat_template("{{ value.append(1) }}").render(value=[])


def test_a_replica_computes_with_the_tensors_it_is_given():
    model = decoder("qwen2")
    replica = shallow_replica(model, {t: t.double() for t in (*model.parameters(), *model.buffers())})
    assert (replica.dtype, model.dtype) == (torch.float64, torch.float32)
    plain_loss(replica, token_rows(1)).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
def test_a_prepacked_weight_gives_the_same_product(dtype, tolerance):
    layer = randomize(torch.nn.Linear(40, 131)).to(dtype).requires_grad_(False)
    if (prepacked := prepack(layer.weight)) is None:
        pytest.skip("this CPU has no oneDNN kernel for the type")
    for shape in ((1, 40), (1, 77, 40)):
        rows = torch.linspace(-1, 1, 40 * shape[-2], dtype=dtype).view(shape)
        assert_close(prepacked_linear(rows, prepacked, layer.bias), layer(rows), tolerance)


def test_the_fused_softmax_gradient_is_autograds():
    scores, upstream = torch.linspace(-2, 2, 12).view(3, 4).requires_grad_(), torch.arange(12.0).view(3, 4).sin()
    weights = scores.softmax(-1)
    assert_close(softmax_backward(upstream, weights.detach()), torch.autograd.grad(weights, scores, upstream)[0])


def test_all_tensors_are_multiplied_in_place():
    tensors = [torch.ones(3), torch.ones(0), torch.ones(2, 2).T]
    multiply_all(tensors, 0.5)
    multiply_all([], 0.5)
    assert [tensor.sum().item() for tensor in tensors] == [1.5, 0, 2]
