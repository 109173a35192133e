device: cpu
gateways: 1
networkPolicy: {enabled: false}
podDisruptionBudget: {enabled: false}
