self-hosted-runner:
  labels: [cuda, npu]
