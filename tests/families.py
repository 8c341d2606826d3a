"""A tiny model of any family that transformers has, built by shrinking its default config."""

import inspect

import torch
import transformers
from helpers import VOCABULARY
from transformers.initialization import no_init_weights
from transformers.models.auto import modeling_auto

MAPPINGS = (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
CLASSES = {name: kind for mapping in MAPPINGS for kind, name in reversed(mapping.items()) if isinstance(name, str)}
MAX_PARAMETERS = 20_000_000
SIZES = {
    1: "n_group topk_group n_groups mamba_n_groups num_groups first_k_dense_replace n_shared_experts num_dense_layers",
    2: """num_key_value_heads num_kv_heads kv_n_heads num_experts_per_tok moe_topk top_k_experts moe_k experts_per_token
        linear_num_key_heads num_global_key_value_heads""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads
        num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads linear_num_heads
        index_n_heads state_size mamba_d_state ssm_state_size rotary_dim""",
    8: """qk_rope_head_dim qk_nope_head_dim linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input
        mamba_n_heads mamba_num_heads chunk_size mamba_chunk_size""",
    16: """head_dim global_head_dim v_head_dim kv_lora_rank q_lora_rank moe_intermediate_size index_head_dim
        shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size mamba_d_head mamba_head_dim
        linear_head_dim""",
    48: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner ffn_hidden_size dff intermediate_size_mlp",
    64: """hidden_size n_embd d_model embed_dim embedding_size word_embed_proj_dim out_hidden_size projection_dim
        emb_dim lru_width attention_hidden_size vision_output_dim projector_input_dim projector_output_dim""",
    128: "mamba_d_ssm",
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()} | {"num_kv_shared_layers": 0}
UNSET = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts", "n_shared_experts")
HALF_ROTARY = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
# What no rule gets right, by the config's model_type.
SPECIAL = {
    "bamba": {"attn_layer_indices": [1]},
    "falcon_h1": {"mamba_d_head": 16},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 5},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    **{kind: {"layer_types": ["conv", "full_attention"]} for kind in ("lfm2", "lfm2_moe")},
    "mamba2": {"num_heads": 8},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "xlnet": {"d_head": 16},
    **{kind: {"rope_parameters": HALF_ROTARY, "head_dim": 16} for kind in ("glm4v_text", "glm4v_moe_text")},
}
DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers", "depth")


class TooLarge(Exception):
    """No rule here shrinks this family's config enough."""


def shrunken(config, layers):
    """The settings that make a config small. Lists with an entry for each layer are cut, keeping each kind."""
    own, changes = vars(config), {}
    depth = next((own[name] for name in DEPTHS if isinstance(own.get(name), int)), None)
    for name, value in own.items():
        if isinstance(value, transformers.PreTrainedConfig):
            changes[name] = rebuilt(value, layers)
        elif isinstance(value, bool) or name.startswith("_"):
            continue
        elif isinstance(value, list | tuple) and len(value) == depth and depth > layers:
            last = next((each for each in reversed(value) if each != value[0]), value[0])
            changes[name] = [SMALL[name]] * layers if name in SMALL else [*value[: layers - 1], last]
        elif value is None and name in UNSET:
            changes[name] = SMALL[name]
        elif isinstance(value, int) and name in DEPTHS:
            changes[name] = min(value, layers)
        elif isinstance(value, int) and name in SMALL:
            changes[name] = min(value, SMALL[name]) if name != "vocab_size" else VOCABULARY
        elif isinstance(value, int) and name.endswith(("token_id", "token_index")) and value >= VOCABULARY:
            changes[name] = 0 if name.startswith("pad") else 1  # the test's rows hold neither
        elif isinstance(value, float) and "drop" in name:
            changes[name] = 0.0
    if own.get("sliding_window"):
        changes["sliding_window"] = 5
    if "kv_lora_rank" in own:
        changes |= {"num_key_value_heads": 4, "head_dim": 8}
    if "is_decoder" in own:
        changes["is_decoder"] = True
    if "mrope_section" in (rope := own.get("rope_parameters") or {}) or "VL" in type(config).__name__:
        changes |= {"rope_parameters": rope | {"mrope_section": [2, 3, 3]}} if rope else {}
    return changes | SPECIAL.get(config.model_type, {})


def rebuilt(config, layers):
    accepted = inspect.signature(type(config).__init__).parameters
    given = {name: value for name, value in vars(config).items() if name in accepted and name != "per_layer_config"}
    return type(config)(**given | {name: v for name, v in shrunken(config, layers).items() if name in accepted})


def tiny(name, layers=2, **settings):
    """A model of the class with this name. Raises if its shrunken config gives none that trains in plain PyTorch."""
    cls = getattr(transformers, name)
    config = rebuilt(cls.config_class(), layers)
    config.get_text_config().update(settings)
    with torch.device("meta"), no_init_weights():
        if (size := cls(config).num_parameters()) > MAX_PARAMETERS:
            raise TooLarge(f"it still has {size:,} parameters")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = cls(config).float().eval()
        for parameter in model.parameters():  # biases of zero and norms of one would hide faults
            parameter.add_(0.05 * torch.randn_like(parameter))
    return model
