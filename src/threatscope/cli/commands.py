"""The table of commands, and the Typer application that is made from it."""

import os
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

from threatscope.runtime.full_install import NotInstalledError, is_full_install, needs_full_install

if TYPE_CHECKING:
    import typer

_HELP = "From labelled screening images to a threat detector that you can defend putting into service."
_RUNTIME_EPILOG = "This is threatscope-runtime. The commands for data, training and releases need the full package."


class Commands(NamedTuple):
    """Commands that share a heading in the help and a module in `cli/`.

    Each is the module's function of that name, or else the module's own Typer application, `app`.
    """

    heading: str
    module: str
    names: list[str]
    in_runtime: bool = False  # Whether threatscope-runtime has them.


COMMANDS = [
    Commands("Projects", "projects", ["init", "sample", "add", "status", "upgrade", "ui", "stage"]),
    Commands("Projects", "team", ["team"]),
    Commands("Datasets", "datasets", ["check", "convert", "diff"]),
    Commands("Models", "models", ["model", "explain"]),
    Commands("Models", "studies", ["study", "search"]),
    Commands("Judging", "evaluation", ["evaluate", "score", "compare"]),
    Commands("Judging", "gate", ["gate"]),
    Commands("Releases", "releases", ["promote", "rollback", "history", "sync", "audit", "restore"]),
    Commands("Releases", "lanes", ["ship"]),
    Commands("In service", "scanning", ["scan", "serve", "drift"], in_runtime=True),
    Commands("In service", "decision_log", ["log"], in_runtime=True),
    Commands("In service", "lanes", ["lane"], in_runtime=True),
    Commands("In service", "scanning", ["export"]),
]


def create_app(called: str = "") -> "typer.Typer":
    """Return the application. If `called` is a command's name it has only that one, which saves loading the others.

    Raises `NotInstalledError` if this is threatscope-runtime, and the command needs the full package.
    """
    if find_spec("rich") is None:  # threatscope-runtime leaves it out. Typer reads this switch when it is imported.
        os.environ["TYPER_USE_RICH"] = "0"
    import typer

    has_all = is_full_install()
    app = typer.Typer(
        callback=lambda: None,  # Without one, Typer takes a lone command for the whole program.
        help=_HELP,
        epilog=None if has_all else _RUNTIME_EPILOG,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    chosen = [commands._replace(names=[called]) for commands in COMMANDS if called in commands.names]
    if chosen and not (has_all or chosen[0].in_runtime):
        raise NotInstalledError(needs_full_install(f"`threatscope {called}`"))
    for commands in chosen or COMMANDS:
        if has_all or commands.in_runtime:
            _add_commands(app, commands)
    return app


def _add_commands(app: "typer.Typer", commands: Commands) -> None:
    module = import_module(f"threatscope.cli.{commands.module}")
    for name in commands.names:
        if hasattr(module, name):
            app.command(rich_help_panel=commands.heading)(getattr(module, name))
        else:
            app.add_typer(module.app, name=name, rich_help_panel=commands.heading)
