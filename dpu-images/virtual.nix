# A DPU for `qemu-system-aarch64 -M virt`: Soft-RoCE for an RNIC, and devdax for its host's memory.
{
  imports = [./dpu.nix];

  services.offpath.role = "virtual";

  boot = {
    kernelParams = ["console=ttyAMA0"];
    kernelModules = ["of_pmem" "dax_pmem" "device_dax"];
  };
}
