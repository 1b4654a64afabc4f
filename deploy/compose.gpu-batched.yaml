# Batched serving in PyTorch: see docs/gpu.md. Give it after compose.gpu.yaml.
services:
  triton:
    environment:
      AIDA_DEVICE: gpu
    tmpfs: !override ["/tmp:exec"] # Compiled kernels are loaded from there.
  gateway:
    environment:
      AIDA_TRITON_SLOTS: "64" # So that batches can fill.
