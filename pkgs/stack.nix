# The daemons, the C library, the examples and the benchmarks.
{
  lib,
  rdma-core,
  rustPlatform,
}:
rustPlatform.buildRustPackage {
  pname = "offpath-stack";
  inherit ((lib.importTOML ../Cargo.toml).workspace.package) version;

  src = lib.fileset.toSource {
    root = ../.;
    fileset = lib.fileset.unions [../Cargo.toml ../Cargo.lock ../stack ../examples];
  };
  cargoLock.lockFile = ../Cargo.lock;
  cargoBuildFlags = ["--workspace"];
  # `ci/test` runs them. Here they would link every test again with whole-program optimisation.
  doCheck = false;

  postInstall = ''
    install -Dm644 stack/ffi/include/offpath.h -t $out/include
  '';

  # They load rdma-core at run time, so the linker has not recorded it.
  postFixup = ''
    patchelf --add-rpath ${lib.makeLibraryPath [rdma-core]} $out/bin/offpathd $out/bin/offpath-load
  '';

  meta = {
    description = "Offpath's data plane";
    license = lib.licenses.asl20;
    platforms = lib.platforms.linux;
    mainProgram = "offpathd";
  };
}
