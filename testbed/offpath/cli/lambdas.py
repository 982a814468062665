"""`offpath lambda`. The compiler and the runtime read their own options and give their help."""

import typer
from typer.core import TyperCommand

from offpath.base import lambda_compiler, prerequisites
from offpath.cli.conventions import become

app = typer.Typer(no_args_is_help=True, help="Build, serve and call lambdas.")


class _Verbatim(TyperCommand):
    """Leaves every argument in `context.args`, even `--` and `--help`."""

    def parse_args(self, ctx: typer.Context, args: list[str]) -> list[str]:  # type: ignore[override]
        ctx.args = args
        return args


@app.command(cls=_Verbatim)
def build(context: typer.Context) -> None:
    """Compile lambdas in C to one program."""
    become(lambda_compiler.PROGRAM, context.args)


@app.command(cls=_Verbatim)
def serve(context: typer.Context) -> None:
    """Serve a manifest's lambdas on UDP or DPDK, with no gateway."""
    prerequisites.provide("dpdk")
    become(lambda_compiler.RUNTIME, ["serve", *context.args])


@app.command(cls=_Verbatim)
def call(context: typer.Context) -> None:
    """Call a lambda over UDP, and print its reply."""
    become(lambda_compiler.RUNTIME, ["call", *context.args])


@app.command(cls=_Verbatim)
def relay(context: typer.Context) -> None:
    """Pass datagrams to a runtime and back, losing, repeating and reordering some."""
    become(lambda_compiler.RUNTIME, ["relay", *context.args])
