"""Pretrained models and checkpoints: downloading, converting and inspecting them."""
