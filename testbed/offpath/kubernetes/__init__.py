"""HeteroK8s from outside: its images, apps as pods, and a throwaway cluster."""
