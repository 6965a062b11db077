"""The `labelsets` command. Each subcommand is the function `run_command` in the module of its name."""

import logging
import signal
import sys
import threading
from importlib import import_module
from typing import Any

import click

from labelsets import LabelsetsError, __version__
from labelsets.utils.process import ignore_image_warnings, retain_freed_memory
from labelsets.utils.progress import is_main_process

from .printing import StderrHandler, escape_control_characters, tolerate_output_encoding

COMMAND_GROUPS = {
    "Prepare datasets": ("stats", "check", "match", "merge", "split", "weaken", "convert"),
    "Train and evaluate": ("train", "eval", "compare", "demo"),
    "Use a model": ("predict", "complete", "analyze", "export"),
}


class LazyGroup(click.Group):
    """A group that imports each subcommand on first use, and reports invalid input as a one-line error."""

    def main(self, *args: Any, **kwargs: Any) -> Any:
        tolerate_output_encoding()
        if threading.current_thread() is not threading.main_thread():
            return super().main(*args, **kwargs)
        # An exception, unlike the default action, stops the workers and removes partial outputs.
        previous_handler = signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
        try:
            return super().main(*args, **kwargs)
        finally:
            signal.signal(signal.SIGTERM, previous_handler)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for names in COMMAND_GROUPS.values() for name in names]

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        return import_module(f".{name}", __name__).run_command if name in self.list_commands(ctx) else None

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        try:
            return super().resolve_command(ctx, args)
        except click.NoSuchCommand:  # click would suggest only commands that are already imported
            raise click.NoSuchCommand(args[0], possibilities=self.list_commands(ctx), ctx=ctx) from None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in COMMAND_GROUPS.items():
            commands = filter(None, (self.get_command(ctx, name) for name in names))
            with formatter.section(title):
                formatter.write_dl([(str(command.name), command.get_short_help_str(70)) for command in commands])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (LabelsetsError, OSError) as error:
            message = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
            raise click.ClickException(escape_control_characters(str(message))) from error


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="labelsets")
def main() -> None:
    """Train one detector or segmenter on several datasets that label different classes.

    Each image keeps the classes that it was annotated for (C⁺) and the other, unknown classes (C⁻). DATA is a COCO,
    LVIS, VOC, YOLO or Open Images dataset, a split directory or a mix file.

    \b
    Example:
      labelsets train a.json voc/ yolo/data.yaml -o run
    """
    ignore_image_warnings()
    if click.get_current_context().invoked_subcommand not in COMMAND_GROUPS["Prepare datasets"]:
        retain_freed_memory()
    logger = logging.getLogger("labelsets")
    logger.handlers = [StderrHandler()]
    logger.setLevel(logging.INFO if is_main_process() else logging.WARNING)
