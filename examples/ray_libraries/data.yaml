name: data
command: python data.py
code: .
requirements: ["ray[default,data]", torch]
ray: {workers: 0-2, gpu_memory: 3GiB}
outputs: [labels.csv]
