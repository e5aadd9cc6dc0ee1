"""Saves a model with random weights for a config.json, to time a shape without its checkpoint.

    python scripts/random_model.py CONFIG OUT [--tokenizer NAME] [--mtp]

Its passes cost what the real model's do. Its acceptance rates mean nothing.
"""

import argparse

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from selfspec.adapters import describe_prediction

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("out")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--mtp", action="store_true", help="with a prediction layer")
    args = parser.parse_args()
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(args.config)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tensors = model.state_dict()
    if args.mtp:
        if not (described := describe_prediction(model)):
            parser.error("this family has no prediction layer")
        tensors |= {name: 0.02 * torch.randn(x).bfloat16() for name, x in described[1].items()}
    model.save_pretrained(args.out, state_dict=tensors)
    AutoTokenizer.from_pretrained(args.tokenizer).save_pretrained(args.out)
