"""Tiny models of every family, with every parameter random, and a byte-level tokenizer."""

import json
import tempfile
from collections import Counter
from copy import deepcopy
from functools import cache, partial

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.modeling_layers import MtpLayer

from selfspec.adapters import ADAPTERS, describe
from selfspec.blocks import build as building
from selfspec.blocks.runner import Runner
from selfspec.cli import main
from selfspec.decoder import Decoder
from selfspec.drafting.heads.head_file import HeadFile
from selfspec.kernels.rows import MAX_ROWS
from selfspec.kernels.torch.backend import TorchBackend
from selfspec.loading.module_weights import ModuleWeights
from selfspec.loading.opening import open_model
from selfspec.loading.prediction import find_prediction
from selfspec.loading.reference import our_logits
from selfspec.loading.weights import prediction_tensors
from selfspec.pipeline import Pipeline
from selfspec.training.network import HeadNetwork, choose_shape

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
END = 256
COMMON = dict(
    vocab_size=259, hidden_size=40, intermediate_size=72, num_hidden_layers=4,
    num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=1024,
    bos_token_id=None, eos_token_id=None, pad_token_id=None,
)  # fmt: skip
MAMBA = dict(mamba_n_heads=4, mamba_d_head=20, mamba_d_state=12, mamba_chunk_size=16)
LAYERS = ["linear_attention", "linear_attention", "full_attention", "linear_attention"]
DELTANET = dict(
    layer_types=LAYERS, head_dim=32, linear_num_key_heads=2, linear_num_value_heads=4,
    linear_key_head_dim=12, linear_value_head_dim=19,
)  # fmt: skip
GRANITE = dict(
    embedding_multiplier=1.5, residual_multiplier=0.6, attention_multiplier=0.2, logits_scaling=1.3
)
SLIDING = dict(sliding_window=24, layer_types=["sliding_attention", "full_attention"] * 2)
EXPERTS = dict(num_experts=12, moe_intermediate_size=24)
# What a family's tiny model has beside COMMON. A family that needs nothing more need not be here.
OWN = {
    "mistral": dict(sliding_window=24),
    "qwen3": dict(head_dim=18),
    "falcon_h1": dict(
        MAMBA, head_dim=16, mamba_d_ssm=80, attention_in_multiplier=0.8, key_multiplier=0.6,
        attention_out_multiplier=0.9, embedding_multiplier=1.7, lm_head_multiplier=0.7,
        mlp_multipliers=[0.85, 0.6], ssm_in_multiplier=1.25, ssm_out_multiplier=0.5,
        ssm_multipliers=[0.7, 0.5, 0.8, 1.2, 0.6],
    ),
    "qwen3_moe": dict(EXPERTS, head_dim=16, num_experts_per_tok=3, norm_topk_prob=True),
    "qwen3_5_text": DELTANET,
    "qwen3_5_moe_text": dict(DELTANET | EXPERTS, num_experts_per_tok=3, shared_expert_intermediate_size=32),
    "granite": GRANITE,
    "granitemoe": dict(GRANITE, num_local_experts=6),
    "granitemoehybrid": dict(MAMBA | GRANITE, layer_types=LAYERS, num_local_experts=0, shared_intermediate_size=56),
    "lfm2": dict(full_attn_idxs=[2], block_auto_adjust_ff_dim=False),
    "ministral3": dict(head_dim=16, rope_parameters=dict(
        rope_type="yarn", rope_theta=500.0, factor=32.0, original_max_position_embeddings=32,
        mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3,
    )),
    "gemma3_text": dict(SLIDING, head_dim=16, query_pre_attn_scalar=20),
    "gemma4_text": dict(
        SLIDING, head_dim=16, global_head_dim=32, num_kv_shared_layers=2, use_double_wide_mlp=True,
        vocab_size_per_layer_input=259, hidden_size_per_layer_input=32, final_logit_softcapping=5.0,
    ),
}  # fmt: skip
# Those that are known by the name of a text model, and two more that need their own options.
FAMILIES = {x: OWN.get(x, {}) for x in ADAPTERS if not CONFIG_MAPPING[x].sub_configs}
FAMILIES["granitemoehybrid+experts"] = OWN["granitemoehybrid"] | dict(num_local_experts=6)
FAMILIES["gemma4_text+experts"] = OWN["gemma4_text"] | dict(
    EXPERTS, top_k_experts=3, enable_moe_block=True, attention_k_eq_v=True, num_kv_shared_layers=0,
    num_global_key_value_heads=1, hidden_size_per_layer_input=0,
)  # fmt: skip
HYBRIDS = ["falcon_h1", "qwen3_5_text", "granitemoehybrid", "lfm2"]
# From the names in transformers' `MtpLayer` to those in Qwen3.5's checkpoints.
MTP_NAMES = {
    "eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden",
    "post_norm": "norm", "mtp_block": "layers.0",
}  # fmt: skip
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)


def randomise(module, seed=0):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, x in module.named_parameters():
            noise = torch.randn(x.shape, generator=generator)
            if x.ndim > 1:
                x.copy_(noise * x.shape[-1] ** -0.5 * (2 if "embed" in name else 1))
            else:
                x.copy_(0.3 * noise + name.endswith(("weight", "scale")))
        for name, x in module.named_buffers():
            if name.endswith("layer_scalar"):
                x.uniform_(0.5, 1.2, generator=generator)
    return module.eval()


def build(family, **options):
    settings = deepcopy(COMMON | FAMILIES.get(family, {}) | options)
    config = AutoConfig.for_model(family.partition("+")[0], **settings)
    return randomise(AutoModelForCausalLM.from_config(config))


def tokenizer(chat=True, end=None):
    """With no `end` token, replies run to their limit."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["</s>", "<s>", "<pad>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token=end,
        pad_token="<pad>",
        chat_template=TEMPLATE if chat else None,
    )


def save(folder, family="llama", chat=True, **options):
    build(family, **options).save_pretrained(folder)
    tokenizer(chat).save_pretrained(folder)
    return str(folder)


def ours(module, backend="numba", chunk=MAX_ROWS):
    weights, on_torch = ModuleWeights(module), TorchBackend(torch.device("cpu"))
    if backend == "torch":
        on_torch.chunk = chunk
        weights.backend = lambda _: on_torch
    return building.build(describe(module), weights)


@cache
def model(family, backend="numba"):
    return ours(build(family), backend)


logits = our_logits


def finals(model, tokens):
    runner = Runner(model)
    return torch.from_numpy(np.concatenate(list(runner.read(runner.new_state(), tokens))))


def tokens(count, seed=0, below=256):
    return torch.randint(below, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def untrained_head(target, exit_layer=1):
    """A head with random weights, and so a useless one."""
    width = target.model.width
    shape = choose_shape(width, 1)
    network = randomise(
        HeadNetwork(shape, torch.stack([torch.zeros(4, width), torch.ones(4, width)]))
    )
    tensors = network.export() | {"vocabulary": np.arange(0, target.model.vocabulary, 2)}
    return HeadFile("tiny", target.fingerprint, exit_layer, shape, tensors, {}, {})


def mtp_layer(module):
    """transformers' own, with random weights, for a Qwen3.5."""
    body, index = module.model, LAYERS.index("full_attention")
    return randomise(MtpLayer(module.config, type(body.layers[0]), type(body.norm), index), seed=1)


def mtp_tensors(module):
    """Those of `mtp_layer`, as a checkpoint has them."""
    named = ((*name.split(".", 1), x) for name, x in mtp_layer(module).state_dict().items())
    return {f"mtp.{MTP_NAMES[part]}.{rest}": x for part, rest, x in named}


def with_mtp(target, module):
    """Gives that layer to the target of a model in memory, which cannot bring its own."""
    with tempfile.TemporaryDirectory() as folder:
        save_file(mtp_tensors(module), file := f"{folder}/mtp.safetensors")
        stored, _ = find_prediction(module, partial(prediction_tensors, [file]))
        return target.with_prediction(stored)


def load(model, **arguments):
    """As `selfspec.load`, but gives what stands behind the decoder."""
    return Pipeline.open(open_model(model, "cpu"), **arguments)


def head_of(model, **arguments):
    return load(model, **arguments).drafts.heads.default


@cache
def target(family="llama", **options):
    return open_model(build(family, **options)).load()


def pipeline(family="llama", head=False, **options):
    """A new one, with an idle engine and no prefixes."""
    loaded = target(family, **options)
    return Pipeline(loaded, tokenizer(), head=untrained_head(loaded) if head else "none")


@cache
def decoder(family="llama", head=False, **options):
    return Decoder(pipeline(family, head, **options))


@torch.no_grad()
def surprise(module, prompt, replies, temperature):
    """Chi-square over whole replies of one length, in standard deviations."""
    size, length = module.config.vocab_size, len(replies[0].token_ids)
    endings = torch.cartesian_prod(*[torch.arange(size)] * length)
    texts = torch.cat([torch.tensor(prompt).expand(len(endings), -1), endings], 1)
    chances = (module(texts).logits[:, len(prompt) - 1 : -1] / temperature).softmax(-1)
    expected = len(replies) * chances.gather(2, endings[..., None]).prod(1).flatten().numpy()
    counts = Counter(tuple(x.token_ids) for x in replies)
    seen, usual = np.array([counts[tuple(x)] for x in endings.tolist()]), expected >= 5
    seen, expected = (np.append(x[usual], x[~usual].sum()) for x in (seen, expected))
    return (((seen - expected) ** 2 / expected).sum() - len(seen)) / (2 * len(seen)) ** 0.5


def cli(capsys, *args):
    """Runs a command in this process, and returns its status, output and errors."""
    capsys.readouterr()
    try:
        status = main([str(arg) for arg in args])
    except SystemExit as stop:
        status = stop.code
    return status, *capsys.readouterr()


def records(output):
    return [json.loads(line) for line in output.splitlines()]
