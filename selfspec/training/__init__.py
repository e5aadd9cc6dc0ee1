"""Trains an exit head by self-distillation, with the target frozen."""
