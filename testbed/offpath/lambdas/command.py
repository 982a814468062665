"""`offpath lambda`. The compiler and the runtime read their own options and give their help."""

import os
import signal
from collections.abc import Sequence
from typing import NoReturn

import typer
from typer.core import TyperCommand

from offpath import installation
from offpath.lambdas import compiler

app = typer.Typer(no_args_is_help=True, help="Build, serve and call lambdas.")


class _Verbatim(TyperCommand):
    """Leaves every argument in `context.args`, even `--` and `--help`."""

    def parse_args(self, ctx: typer.Context, args: list[str]) -> list[str]:  # type: ignore[override]
        ctx.args = args
        return args


def _become(program: str, arguments: Sequence[str]) -> NoReturn:
    path = compiler.find(program)
    # Python ignores these two, and the program would inherit that.
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    os.execve(path, [path, *arguments], installation.environment())


@app.command(cls=_Verbatim)
def build(context: typer.Context) -> None:
    """Compile lambdas in C to one program."""
    _become(compiler.PROGRAM, context.args)


@app.command(cls=_Verbatim)
def serve(context: typer.Context) -> None:
    """Serve a manifest's lambdas on UDP or DPDK, with no gateway."""
    _become(compiler.RUNTIME, ["serve", *context.args])


@app.command(cls=_Verbatim)
def call(context: typer.Context) -> None:
    """Call a lambda over UDP, and print its reply."""
    _become(compiler.RUNTIME, ["call", *context.args])


@app.command(cls=_Verbatim)
def relay(context: typer.Context) -> None:
    """Pass datagrams to a runtime and back, losing, repeating and reordering some."""
    _become(compiler.RUNTIME, ["relay", *context.args])
