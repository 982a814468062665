"""The programs that the experiments measure. They run on the target, and use no Offpath."""

from importlib.resources import files

from offpath.targets import Target

_INTERPRETERS = {"py": "python3", "js": "node"}


def source(name: str) -> str:
    """`offpath bench` has one of them too."""
    package = "offpath.lab" if name == "assistant.js" else __package__
    return files(package).joinpath(name).read_text()


def command(target: Target, name: str) -> list[str]:
    """Copies a script to the target. Do it once, as a copy that is starting may be reading it."""
    return [_INTERPRETERS[name.rpartition(".")[2]], target.write(name, source(name))]
