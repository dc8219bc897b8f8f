"""Option validation that Typer does not provide."""

from collections import Counter
from typing import Any

from typer.core import TyperCommand

from asctool.errors import UsageError


class StrictCommand(TyperCommand):
    """A command that rejects a repeated single-value option. Typer would silently use the last value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing:
            *_, passed_options = self.make_parser(ctx).parse_args(list(args))
            for option, count in Counter(passed_options).items():
                if count > 1 and not option.multiple and not getattr(option, "is_flag", False):
                    raise UsageError(f"{option.opts[-1]} was passed {count} times, but takes one value; pass it once")
        return super().parse_args(ctx, args)
