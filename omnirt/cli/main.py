"""The entry point. Commands import the runtime only once they run, so `--help` is quick."""

import os
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

import omnirt
from omnirt.cli.bench.command import bench
from omnirt.cli.check.command import check
from omnirt.cli.plan import plan
from omnirt.cli.serve import serve
from omnirt.cli.tiny import tiny
from omnirt.errors import OmnirtError


class StrictCommand(TyperCommand):
    """Refuses a flag that has an empty value or two different ones. Typer would silently take the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [param for param in self.params if isinstance(param, TyperOption)]
        by_name = {name: option for option in options for name in (*option.opts, *option.secondary_opts)}
        seen: dict[TyperOption, tuple[str, object]] = {}
        words = iter(args)
        for word in words:
            if word == "--":
                break
            name, equals, attached = word.partition("=")
            if (option := by_name.get(name)) is None:
                continue
            if option.is_flag:
                value: object = name in option.opts
            else:
                value = attached if equals else next(words, None)
            if value == "":  # An unset shell variable would mean no key, every address, or the current folder.
                ctx.fail(f"{name} is empty; give it a value, or leave it out")
            first_name, first_value = seen.setdefault(option, (name, value))
            if value != first_value and not option.multiple:  # The values are not shown, since one may be a key.
                if name == first_name:
                    ctx.fail(f"{name} is given twice, with different values; keep one")
                ctx.fail(f"{first_name} and {name} set the same thing differently; keep one")
        return super().parse_args(ctx, args)


app = typer.Typer(
    help="Serve text, speech, image and video models through an OpenAI-compatible API.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (serve, plan, check, bench, tiny):
    app.command(cls=StrictCommand)(command)


def _print_version(requested: bool) -> None:
    if requested:
        print(f"omnirt {omnirt.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # Thread pools that spin in the server would take cores from the workers.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # A torch_npu that cannot load would otherwise fail `import torch`, before anything could say why.
    os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    try:
        app()
    except OmnirtError as error:
        sys.exit(f"error: {error}")
