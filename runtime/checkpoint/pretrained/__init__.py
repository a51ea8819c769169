"""Weights in safetensors files and Hugging Face folders."""
