"""The Kubernetes pool: actions as Jobs, and services as Knative Services or Deployments."""
