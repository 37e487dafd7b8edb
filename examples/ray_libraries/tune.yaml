name: tune
command: python tune.py
code: .
requirements: ["ray[default,tune]", torch]
ray: {workers: 0-2, gpu_memory: 3GiB}
outputs: [results]
