apiVersion: v2
name: mqa-server
description: A GPU-resident gRPC service for LLM attention kernels
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"
