"""Container images, and apps as Kubernetes objects."""
