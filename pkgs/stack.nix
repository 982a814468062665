# The daemons, the C and preload libraries, the examples and the benchmarks.
{
  lib,
  dpdk,
  buildPackages,
  iproute2,
  makeBinaryWrapper,
  nftables,
  numactl,
  openssl,
  pkg-config,
  rdma-core,
  rustPlatform,
  # Without them it is what a deployment needs, which is quicker to build for a DPU.
  withBenchmarks ? true,
  # The user's own copies: what ./doca.nix makes, and a folder with lib/libfstack.a.
  docaSdk ? null,
  fstackPrefix ? null,
}: let
  withDoca = docaSdk != null;
  withFstack = fstackPrefix != null;
in
  rustPlatform.buildRustPackage {
    pname =
      if withBenchmarks
      then "offpath-stack"
      else "offpath-daemons";
    inherit ((lib.importTOML ../Cargo.toml).workspace.package) version;

    src = lib.fileset.toSource {
      root = ../.;
      fileset = lib.fileset.unions [../Cargo.toml ../Cargo.lock ../stack ../examples];
    };
    cargoLock.lockFile = ../Cargo.lock;
    cargoBuildFlags = ["--workspace"] ++ lib.optionals (!withBenchmarks) (map (it: "--exclude=offpath-${it}") ["bench" "sim"]);
    buildFeatures = lib.optional withBenchmarks "iceoryx2" ++ lib.optional withDoca "doca" ++ lib.optional withFstack "fstack";
    # `ci/test` runs them. Here they would link every test again with whole-program optimisation.
    doCheck = false;

    # clang compiles hetero-netns's eBPF, for which its wrapper's flags are wrong.
    nativeBuildInputs = [buildPackages.llvmPackages.clang-unwrapped makeBinaryWrapper pkg-config] ++ lib.optional withDoca rustPlatform.bindgenHook;
    buildInputs =
      # pkg-config follows libdpdk.pc to all that DPDK was built with.
      [dpdk]
      ++ dpdk.buildInputs
      ++ lib.optionals withDoca [docaSdk rdma-core]
      ++ lib.optionals withFstack [numactl openssl];
    env =
      lib.optionalAttrs withDoca {DOCA_DIR = "${docaSdk}";}
      // lib.optionalAttrs withFstack {FSTACK_DIR = "${fstackPrefix}";};

    postInstall = ''
      install -Dm644 stack/ffi/include/offpath.h -t $out/include
      make -C stack/drivers/dpdk/shim OUT=$TMPDIR/shim
      install -Dm755 $TMPDIR/shim/liboffpath_dpdk.so -t $out/lib
      # First, as BusyBox has an `ip` too.
      wrapProgram $out/bin/offpath-netns --prefix PATH : ${lib.makeBinPath [iproute2 nftables]}
    '';

    # They load rdma-core and DOCA at run time, so the linker has not recorded those.
    postFixup = ''
      patchelf --add-rpath ${lib.makeLibraryPath ([rdma-core] ++ lib.optional withDoca docaSdk)} \
        $out/bin/* $out/lib/liboffpath.so $out/lib/liboffpath_python.so
    '';

    meta = {
      description = "Offpath's data plane";
      license = lib.licenses.asl20;
      platforms = lib.platforms.linux;
      mainProgram = "offpathd";
    };
  }
