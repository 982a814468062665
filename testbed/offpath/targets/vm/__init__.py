"""The `vm` target: QEMU guests with Soft-RoCE. `docs/vm.md` draws the cluster."""
