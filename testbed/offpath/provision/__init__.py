"""Gets Offpath onto other machines: over SSH, as images and BFBs, and into Kubernetes."""
