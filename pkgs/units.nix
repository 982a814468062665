# The units that the Debian images have too, and their scripts. The modules say where each unit
# finds its programs.
{
  lib,
  stdenvNoCC,
  bashNonInteractive,
}:
stdenvNoCC.mkDerivation {
  name = "offpath-units";
  src = lib.fileset.toSource {
    root = ../.;
    fileset = lib.fileset.unions [./systemd ../dpu-images/bluefield];
  };

  # For the scripts' first lines.
  strictDeps = true;
  buildInputs = [bashNonInteractive];

  postPatch = ''
    substituteInPlace pkgs/systemd/offpath.service --replace-fail /usr/bin/offpathd offpathd
  '';

  installPhase = ''
    runHook preInstall
    find . \( -name '*.service' -o -name '*.path' \) -exec install -Dm644 -t $out/lib/systemd/system {} +
    find . -type f -name 'offpath-*' ! -name '*.*' -exec install -Dm755 -t $out/bin {} +
    install -Dm644 pkgs/systemd/tmpfiles.conf $out/lib/tmpfiles.d/offpath.conf
    install -Dm644 pkgs/systemd/70-offpath.rules -t $out/lib/udev/rules.d
    runHook postInstall
  '';

  meta = {
    description = "Offpath's systemd units";
    license = lib.licenses.asl20;
    platforms = lib.platforms.linux;
  };
}
