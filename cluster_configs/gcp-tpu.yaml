# Cloud TPUs for plain Ray work, which asks for resources={"TPU": 4}, or for a whole slice with
# {"TPU-v5litepod-16-head": 1}. Actions do not run on TPUs. See docs/reference/gcp.md.
cluster_name: tpu-fleet
max_workers: 3
idle_timeout_minutes: 10        # a TPU takes minutes to come back
provider:
  type: external
  module: rayfleet_provider.FleetProvider
  cloud: gcp
  project_id: my-project        # change this
  region: us-west4
  availability_zone: us-west4-a
auth:
  ssh_user: ubuntu
head_node_type: head
available_node_types:
  head:
    resources: {}
    # Ray needs the same Python on every node, so the head has the TPU runtime's Ubuntu.
    node_config:
      machineType: n2-standard-4
      disks:
        - boot: true
          initializeParams:
            diskSizeGb: 100
            sourceImage: projects/ubuntu-os-cloud/global/images/family/ubuntu-2204-lts
  one-host:
    max_workers: 2
    resources: {}
    node_config:
      acceleratorType: v5litepod-4
      runtimeVersion: v2-alpha-tpuv5-lite
      schedulingConfig: {spot: true}
  four-hosts:
    max_workers: 1              # slices, not hosts
    resources: {}
    node_config:
      acceleratorConfig: {type: V5LITE_POD, topology: 4x4}
      runtimeVersion: v2-alpha-tpuv5-lite
setup_commands:
  - python3 -m pip --version || (sudo apt-get update && sudo apt-get install -y python3-pip)
head_setup_commands: []
worker_setup_commands: []
