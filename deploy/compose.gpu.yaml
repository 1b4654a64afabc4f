# Give it after compose.yaml.
services:
  triton:
    image: aida-triton-gpu
    build: {target: triton-gpu}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
