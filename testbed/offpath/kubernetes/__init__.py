"""A throwaway Kubernetes cluster on this machine, for tests and experiments."""
