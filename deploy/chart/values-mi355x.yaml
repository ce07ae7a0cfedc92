image:
  repository: mqa-server-rocm

gpu:
  resource: amd.com/gpu
  nodeLabels:
    # From AMD's node labeller: the MI355X and its virtual function.
    amd.com/gpu.device-id: ["75a3", "75b3"]
