"""Four architectures that differ in how they mix positions, and in little else."""

from typing import Any

import torch
from recipes import Recipe
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 1024
PARAMETERS = 2_000_000
COMMON = {
    "vocab_size": VOCABULARY, "hidden_size": 128, "num_hidden_layers": 8, "head_dim": 64,
    "num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 2048,
    "tie_word_embeddings": True, "bos_token_id": None, "eos_token_id": 0, "pad_token_id": None,
}  # fmt: skip
MAMBA = {"mamba_expand": 1, "mamba_n_heads": 4, "mamba_d_head": 32, "mamba_chunk_size": 32}
DELTANET = {"linear_num_key_heads": 4, "linear_num_value_heads": 4, "linear_value_head_dim": 32}
STATES = {"mamba2": "mamba_d_state", "deltanet": "linear_key_head_dim"}  # By block.
INTERLEAVED = {"layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 2}
GRANITE = {
    "num_local_experts": 0,
    "position_embedding_type": "rope",
    "attention_multiplier": 64**-0.5,
}
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "dense": ("llama", {}),
    "parallel-mamba2": (
        "falcon_h1",
        MAMBA | {"mamba_d_ssm": 128, "mamba_rms_norm": True, "mamba_norm_before_gate": False},
    ),
    "interleaved-mamba2": ("granitemoehybrid", MAMBA | INTERLEAVED | GRANITE),
    "interleaved-deltanet": ("qwen3_5_text", DELTANET | INTERLEAVED),
}


def build(name: str, recipe: Recipe, seed: int) -> Any:
    """An untrained model, whose MLPs take up what its mixers leave of the parameters."""
    narrow, wide = (_model(name, recipe, width).num_parameters() for width in (16, 32))
    torch.manual_seed(seed)
    model = _model(name, recipe, 16 + 16 * round((PARAMETERS - narrow) / (wide - narrow)))
    for module in model.modules():
        if hasattr(module, "A_log"):
            # Mamba-2's own start. With transformers', a state forgets within a token or two.
            steps = torch.logspace(-3, -1, len(module.dt_bias))
            module.dt_bias.data.copy_(steps.expm1().log())
            module.A_log.data.uniform_(1, 16).log_()
            module.conv1d.reset_parameters()
    return model


def _model(name: str, recipe: Recipe, mlp: int) -> Any:
    family, options = SHAPES[name]
    width = "shared_intermediate_size" if family == "granitemoehybrid" else "intermediate_size"
    sizes = {STATES[block]: recipe.state for block in STATES if name.endswith(block)} | {width: mlp}
    rope = {"rope_type": "default", "rope_theta": recipe.rope_base}
    config = AutoConfig.for_model(family, **COMMON | options | sizes, rope_parameters=rope)
    return AutoModelForCausalLM.from_config(config)
