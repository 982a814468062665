"""The `offpath` command. Commands import what they need, so that the quick ones start quickly."""

import signal
import sys
from typing import Annotated, Any

import typer

from offpath import __version__
from offpath.base.errors import OffpathError, UsageError
from offpath.cli import (
    bfb,
    deploy,
    doctor,
    image,
    inspecting,
    kubernetes,
    lambdas,
    measuring,
    serving,
    verbs,
    vm,
    workspace,
)

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command("list")(measuring.list_experiments)
for command in (
    workspace.init,
    measuring.run,
    measuring.report,
    measuring.compare,
    measuring.dashboard,
    measuring.bench,
    measuring.sim,
    serving.up,
    serving.check,
    serving.status,
    serving.weight,
    serving.reload,
    serving.down,
    inspecting.logs,
    inspecting.trace,
    deploy.deploy,
    doctor.doctor,
    doctor.setup,
    workspace.clean,
):
    app.command()(command)
app.command("exec", context_settings={"allow_interspersed_args": False})(serving.execute)
app.command(context_settings=verbs.PASS_THROUGH)(verbs.verbs)
app.add_typer(bfb.app, name="bfb")
app.add_typer(image.app, name="image")
app.add_typer(kubernetes.app, name="kubernetes")
app.add_typer(lambdas.app, name="lambda")
app.add_typer(vm.app, name="vm")


@app.callback(invoke_without_command=True)
def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """A reproducible testbed for DPU-offloaded serverless computing."""
    if version:
        print(f"offpath {__version__}")
        raise typer.Exit


def _without_types(command: Any) -> Any:
    """Typer's help would give each argument's type as Python spells it."""
    for it in command.params:
        if it.param_type_name == "argument":
            it.display_type_rich = lambda ctx: None
        elif not it.metavar and not it.is_flag:
            it.metavar = it.opts[0].lstrip("-").upper()
    for below in getattr(command, "commands", {}).values():
        _without_types(below)
    return command


def commands() -> Any:
    return _without_types(typer.main.get_command(app))


def main() -> None:
    # As with Ctrl-C, whatever has been started is then stopped on the way out. A script's
    # background job starts with SIGINT ignored.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.default_int_handler)
    try:
        commands()(prog_name="offpath")
    except (OffpathError, OSError) as error:
        print(f"offpath: {error}", file=sys.stderr)
        sys.exit(UsageError.exit_code if isinstance(error, UsageError) else 1)
