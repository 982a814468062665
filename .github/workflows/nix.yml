# Builds what `ci/check-flake` only evaluates. A DPU's kernel and system take hours without a binary
# cache, so it runs only where the variable CACHIX_CACHE and the secret CACHIX_AUTH_TOKEN are set.
name: Nix

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: nix-${{ github.ref }}
  cancel-in-progress: false

jobs:
  build:
    if: vars.CACHIX_CACHE != ''
    name: ${{ matrix.outputs }}
    runs-on: ${{ matrix.runner || 'ubuntu-24.04' }}
    timeout-minutes: 360
    strategy:
      fail-fast: false
      matrix:
        include:
          - outputs: offpath daemons units devShells.x86_64-linux.default
          - outputs: offpath daemons
            runner: ubuntu-24.04-arm
          - outputs: checks.x86_64-linux.assertions checks.x86_64-linux.lint checks.x86_64-linux.dashboard
          - outputs: checks.x86_64-linux.cluster
          - outputs: image-worker image-worker-netboot
          - outputs: image-ingress image-ingress-netboot
          - outputs: image-client image-client-netboot
          - outputs: image-control image-control-netboot
          # One job, as they share a kernel and a cross toolchain.
          - outputs: bfb-bluefield2 bfb-bluefield2-emmc bfb-bluefield3 bfb-bluefield3-emmc image-virtual-dpu
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false

      - name: Make room for images
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /opt/hostedtoolcache/CodeQL

      - name: Let systemd-repart have a user namespace
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0

      # It also opens /dev/kvm to the builds.
      - uses: cachix/install-nix-action@v31

      - uses: cachix/cachix-action@v16
        with:
          name: ${{ vars.CACHIX_CACHE }}
          authToken: ${{ secrets.CACHIX_AUTH_TOKEN }}
          # NVIDIA's firmware is not ours to pass on, and whole images would only fill the cache.
          pushFilter: '(mlxbf-bootimages|\.bfb$|squashfs|-initrd$|-netboot$|netboot\.ipxe$|-offpath-(worker|ingress|client|control)$)'

      - name: Build
        env:
          OUTPUTS: ${{ matrix.outputs }}
        run: |
          read -ra outputs <<<"$OUTPUTS"
          nix build --no-link --print-build-logs --keep-going "${outputs[@]/#/.#}"
