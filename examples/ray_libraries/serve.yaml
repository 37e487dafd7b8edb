name: serve
command: python serve.py
code: .
requirements: ["ray[serve]", torch]
ray: {workers: 1-2, gpu_memory: 3GiB}
ports: [8000]
