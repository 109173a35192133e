apiVersion: v2
name: paceline
description: Serves models on many GPUs with every stream at a steady pace, as a KubeRay RayService
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.28.0-0"
keywords: [llm, vllm, ray]
