"""Writes docs/commands.md and completions/ from the command line's own definitions. Run it with `make generated`."""

import inspect
from pathlib import Path

import typer

from asctool.cli.program.app import build_app

ROOT = Path(__file__).parent.parent
INTRODUCTION = """# Commands

<!-- Written by `make generated`. Change the commands' help, not this page. -->

Results go to `-o`, or to standard output: as TSV in a pipe; and on a terminal aligned, without the probabilities, and
with as many columns as fit. `-` reads standard input. Messages and progress bars go to standard error.

| Exit code | Meaning |
|---|---|
| 0 | Done |
| 1 | Failed |
| 2 | Wrong usage |
| 3 | Done, but some inputs were skipped or cut off, and each is named. `--skip-ok` makes this 0. |

For completion, source `completions/asctool.bash`, put `completions/_asctool` on zsh's `fpath`, or copy
`completions/asctool.fish` to `~/.config/fish/completions/`.
"""


def reference(commands: dict) -> str:
    parts = [INTRODUCTION]
    for name, command in commands.items():
        summary, _, example = inspect.cleandoc(command.help).partition("\b\nExample:")
        parts.append(
            f"## {name}\n\n{summary.strip()}\n\n```\n{example.strip()}\n```\n\n| Argument | Meaning |\n|---|---|"
        )
        for parameter in command.params:
            is_option = parameter.param_type_name == "option"
            usage = " ".join(filter(None, [", ".join(parameter.opts) if is_option else "", parameter.metavar]))
            shows_default = is_option and parameter.metavar and parameter.default is not None
            default = f" Default: {parameter.default}." if shows_default else ""
            parts[-1] += "\n| `" + usage.replace("|", "\\|") + f"` | {parameter.help}{default} |"
        parts[-1] += "\n"
    return "\n".join(parts)


def _options(command) -> list:
    return [parameter for parameter in command.params if parameter.param_type_name == "option"]


def _words(command) -> str:
    return " ".join([*(name for option in _options(command) for name in option.opts), "--help"])


def _quoted(text: str) -> str:
    return "'" + text.replace("'", "'\\''") + "'"


def bash(commands: dict) -> str:
    cases = "".join(f"    {name}) words='{_words(command)}' ;;\n" for name, command in commands.items())
    return f"""_asctool() {{
  local current=${{COMP_WORDS[COMP_CWORD]}} words=
  if ((COMP_CWORD == 1)); then
    words='{" ".join(commands)} --help --version'
  elif [[ $current == -* ]]; then
    case ${{COMP_WORDS[1]}} in
{cases}    esac
  fi
  COMPREPLY=($(compgen -W "$words" -- "$current"))
}}
complete -o default -F _asctool asctool
"""


def zsh(commands: dict) -> str:
    def specification(name: str, option) -> str:
        meaning = option.help.replace("[", "(").replace("]", ")").replace(":", "\\:")
        return _quoted(f"*{name}[{meaning}]" + (f":{option.metavar}:_files" if option.metavar else ""))

    names = "".join(f"    {_quoted(f'{name}:{command.help.splitlines()[0]}')}\n" for name, command in commands.items())
    cases = ""
    for name, command in commands.items():
        lines = "".join(
            f"    {specification(flag, option)} \\\n" for option in _options(command) for flag in option.opts
        )
        cases += f"  {name}) _arguments \\\n{lines}    '*:path:_files' ;;\n"
    return f"""#compdef asctool
if ((CURRENT == 2)); then
  local -a names=(
{names}  )
  _describe command names
  return
fi
shift words
((CURRENT--))
case $words[1] in
{cases}esac
"""


def fish(commands: dict) -> str:
    lines = []
    for name, command in commands.items():
        lines.append(
            f"complete -c asctool -n __fish_use_subcommand -f -a {name} -d {_quoted(command.help.splitlines()[0])}"
        )
        for option in _options(command):
            flags = " ".join(f"-l {flag[2:]}" if flag.startswith("--") else f"-s {flag[1:]}" for flag in option.opts)
            takes_value = " -r" if option.metavar else ""
            condition = _quoted(f"__fish_seen_subcommand_from {name}")
            lines.append(f"complete -c asctool -n {condition} {flags}{takes_value} -d {_quoted(option.help)}")
    return "\n".join(lines) + "\n"


def generated() -> dict[Path, str]:
    commands = typer.main.get_command(build_app()).commands
    writers = {
        "docs/commands.md": reference,
        "completions/asctool.bash": bash,
        "completions/_asctool": zsh,
        "completions/asctool.fish": fish,
    }
    return {ROOT / name: write(commands) for name, write in writers.items()}


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text, encoding="utf-8")
