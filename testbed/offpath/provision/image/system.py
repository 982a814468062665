"""A Debian system, made without running any of its programs, and so without root or an emulator."""

import platform
import re
import stat
from pathlib import Path

from offpath import installation
from offpath.base.errors import UsageError
from offpath.provision import workloads
from offpath.provision.image import kernel, payload, roles, services, tools
from offpath.provision.image.kernel import Kernel
from offpath.provision.image.spec import Spec
from offpath.provision.image.tree import Tree

PYTHON = Path("/usr/bin/python3")
_MASKED = [
    # The experiments start their own.
    *(f"{it}.service" for it in workloads.SERVERS),
    # Timers would disturb a measurement, and servers need no database of keyboards and mice.
    *["apt-daily.timer", "apt-daily-upgrade.timer", "systemd-hwdb-update.service"],
    # They only slow the boot: there is no screen, and no program in a foreign format.
    *["modprobe@drm.service", "systemd-binfmt.service"],
    # With no password, nobody can log in at a console.
    *["getty.target", "serial-getty@.service"],
    # Ports with no DHCP server are normal here.
    "systemd-networkd-wait-online.service",
]
_SOURCES = """\
Types: deb
URIs: http://deb.debian.org/{archive}
Suites: {suites}
Components: main
Signed-By: /usr/share/keyrings/debian-archive-keyring.gpg
"""


def unpack(spec: Spec, work: Path) -> Tree:
    role = spec.role
    packages = [*roles.EVERYWHERE, *(roles.ON_A_DPU if role.is_dpu else roles.ON_A_HOST)]
    packages += [*(roles.ON_THE_CONTROL_NODE if spec.is_control else []), *spec.names]
    for index, deb in enumerate(spec.debs):
        # apt takes only this suffix, and reads some characters of a name as syntax.
        (link := work / f"own-{index}.deb").symlink_to(deb.absolute())
        packages.append(str(link))
    kernels = [str(it.absolute()) for it in spec.kernel] or [kernel.SERIES]
    tools.run(services.sources() / "unpack", work, role.architecture, *kernels, "--", *packages)
    return Tree(work / "root")


def _stand_in_for_scripts(tree: Tree) -> None:
    """Does what the system needs of its packages' scripts. systemd-sysusers does the rest."""
    for path, source in {
        "etc/passwd": "base-passwd/passwd.master",
        "etc/group": "base-passwd/group.master",
        "etc/nsswitch.conf": "libc-bin/nsswitch.conf",
        "etc/profile": "base-files/profile",
        "etc/ssh/sshd_config": "openssh/sshd_config",
    }.items():
        tree.copy(tree.find(f"usr/share/{source}"), path)
    for path, target in {
        "etc/alternatives/awk": "/usr/bin/mawk",
        "usr/bin/awk": "/etc/alternatives/awk",
        "etc/resolv.conf": "../run/systemd/resolve/stub-resolv.conf",
        "var/lock": "/run/lock",
        "var/run": "/run",
    }.items():
        tree.link(path, target)
    authorities = sorted(tree.find("usr/share/ca-certificates").rglob("*.crt"))
    tree.write("etc/ssl/certs/ca-certificates.crt", "".join(it.read_text() for it in authorities))
    # Every file is root's, so these would run in root's group and not in their own.
    for program in [*tree.find("usr/bin").iterdir(), *tree.find("usr/sbin").iterdir()]:
        if (mode := program.lstat().st_mode) & stat.S_ISGID:
            program.chmod(mode & ~stat.S_ISGID)
    # Bytecode is the same on every architecture. Without it, each boot from RAM compiles anew.
    if PYTHON.exists() and (library := tree.find(f"usr/lib/{PYTHON.resolve().name}")).is_dir():
        tools.run(PYTHON, "-I", "-m", "compileall", "-qq", "-s", tree.root, "-p", "/", library)


def _set_up_debian(tree: Tree, spec: Spec) -> None:
    tree.overlay(services.sources() / "root")
    # Left empty, it is drawn at boot.
    tree.write("etc/machine-id", "", 0o444)
    tree.write("etc/hostname", f"offpath-{spec.role.name}\n")
    suite = platform.freedesktop_os_release()["VERSION_CODENAME"]
    archives = {"debian": f"{suite} {suite}-updates", "debian-security": f"{suite}-security"}
    stanzas = [_SOURCES.format(archive=name, suites=suites) for name, suites in archives.items()]
    tree.write("etc/apt/sources.list.d/debian.sources", "\n".join(stanzas))
    tree.mask(*_MASKED)
    tree.enable("ssh.service", "systemd-networkd.service")
    tree.enable("systemd-resolved.service", "systemd-timesyncd.service", target="sysinit")
    if spec.packages or spec.grafana:
        tree.enable("offpath-configure.service")


def _let_in(tree: Tree, spec: Spec) -> None:
    for user in {machine.table["ssh_user"] or "root" for machine in spec.machines}:
        if not re.fullmatch(r"[a-z_][a-z0-9_-]{0,30}", user) or user == "offpath":
            raise UsageError(f"an image cannot have the SSH user {user!r}; choose another name")
        tree.write(f"etc/ssh/authorized_keys/{user}", "".join(f"{it}\n" for it in spec.keys))
        if user != "root":
            home = f"/home/{user}"
            tree.write(f"etc/sysusers.d/ssh-{user}.conf", f"u {user} - - {home} /bin/bash\n")
            tree.write(f"etc/tmpfiles.d/ssh-{user}.conf", f"d {home} 0700 {user} {user}\n")
            tree.write(f"etc/sudoers.d/{user}", f"{user} ALL=(ALL) NOPASSWD: ALL\n", 0o440)


def _check_libraries(tree: Tree, programs: dict[str, Path]) -> None:
    """Better now than after a flash."""
    present = {it.name for it in tree.root.rglob("*.so*")}
    for name, program in programs.items():
        listing = tools.run("readelf", "--dynamic", program.absolute()).decode()
        if missing := set(re.findall(r"\(NEEDED\).*\[(.*)\]", listing)) - present:
            raise UsageError(
                f"{name} needs {', '.join(sorted(missing))}, which the image lacks;"
                " add the packages with --package"
            )


def _build_with_fstack(prefix: Path) -> Path:
    """In a folder of its own, so that the checkout's binaries stay as they are."""
    folder = installation.root() / "target/fstack"
    cargo = installation.which("cargo") or Path.home() / ".cargo/bin/cargo"
    build = ["build", "--release", "--locked", "--package=offpathd", "--features=fstack"]
    variable = f"FSTACK_DIR={prefix.absolute()}"
    tools.run("env", variable, cargo, *build, "--target-dir", folder, cwd=installation.root())
    return folder / "release/offpathd"


def _install_offpath(tree: Tree, spec: Spec) -> None:
    payload.stage(spec.role.architecture, tree.root)
    shim = installation.binaries("arm64").with_name("lib") / "liboffpath_dpdk.so"
    if spec.role.is_dpu and shim.is_file():
        tree.copy(shim, "usr/lib/")
    own = {"offpathd": _build_with_fstack(spec.fstack)} if spec.fstack else spec.own_programs()
    _check_libraries(tree, own)
    for name, program in own.items():
        tree.copy(program, f"{payload.HOME}/{name}")
        tree.find(f"{payload.HOME}/{name}").chmod(0o755)
    tree.write("etc/offpath/flavour", "debian\n")
    tree.enable("offpath.service", "offpath.path")


def configure(tree: Tree, spec: Spec, linux: Kernel) -> None:
    _stand_in_for_scripts(tree)
    tools.run("depmod", "--basedir", tree.root, linux.release)
    _set_up_debian(tree, spec)
    _let_in(tree, spec)
    _install_offpath(tree, spec)
    services.install(tree, spec)
