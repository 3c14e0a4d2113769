"""Triton kernels of the GPU trainer.

Tensors lead with the clients of a stack, or with (steps, clients) if they belong to a plan. Kernels read the
step from device memory, so that one CUDA graph serves every step. Only a model's sizes are compiled in.
"""
