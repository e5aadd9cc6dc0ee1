"""Saves a model with random weights for a config.json, to time a shape without its checkpoint.

    python scripts/random_model.py CONFIG OUT [--tokenizer NAME]

Its passes cost what the real model's do. Its acceptance rates mean nothing.
"""

import argparse

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("out")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(args.config)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(args.out)
    AutoTokenizer.from_pretrained(args.tokenizer).save_pretrained(args.out)
