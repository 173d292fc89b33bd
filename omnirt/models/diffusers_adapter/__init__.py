"""Serves diffusers' Qwen-Image, Flux and Wan from their published layouts."""
