image:
  repository: mqa-server-rocm

gpu:
  resource: amd.com/gpu
  nodeLabels:
    # From AMD's node labeller: the MI300X and the MI300X HF, each with its virtual function.
    amd.com/gpu.device-id: ["74a1", "74b5", "74a9", "74bd"]
