image:
  repository: mqa-server-cuda

gpu:
  resource: nvidia.com/gpu
  nodeLabels:
    # From NVIDIA's GPU feature discovery: Hopper, for which the kernels are tuned.
    nvidia.com/gpu.compute.major: ["9"]
