# The headers and the three libraries that Offpath uses, out of the user's own DOCA SDK.
{
  stdenv,
  autoPatchelfHook,
  libbsd,
  rdma-core,
  # A copy of /opt/mellanox/doca, for the architecture that is being built for.
  sdk,
  libraries ? [],
}:
stdenv.mkDerivation {
  name = "doca-for-offpath";
  dontUnpack = true;
  dontStrip = true;
  nativeBuildInputs = [autoPatchelfHook];
  buildInputs = libraries ++ [libbsd rdma-core stdenv.cc.cc.lib];

  installPhase = ''
    runHook preInstall
    if [[ ! -e ${sdk}/include/doca_version.h ]]; then
      echo "services.offpath.doca.sdk has no include/doca_version.h; give a copy of /opt/mellanox/doca" >&2
      exit 1
    fi
    mkdir -p $out/lib
    cp -rL --no-preserve=mode ${sdk}/include $out
    shopt -s nullglob
    for name in comch common dma; do
      files=(${sdk}/{lib/${stdenv.hostPlatform.parsed.cpu.name}-linux-gnu,lib64,lib}/libdoca_$name.so*)
      if ((''${#files[@]} == 0)); then
        echo "services.offpath.doca.sdk has no libdoca_$name.so for ${stdenv.hostPlatform.system}" >&2
        exit 1
      fi
      cp -P --no-preserve=mode "''${files[@]}" $out/lib
    done
    runHook postInstall
  '';
}
