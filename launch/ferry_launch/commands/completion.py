from __future__ import annotations

from dataclasses import dataclass

from ferry_core.options import declared, option
from ferry_launch.command import REGISTRY, command, load_commands


@dataclass(frozen=True)
class Options:
    shell: str = option("bash", "The shell to write for.", choices=("bash", "zsh"), positional=True)


# fire's own script looks only at the last command word, so it would confuse `tpu run` with `swag run`.
_BASH = """_ferry() {{
  local offers typed="${{COMP_WORDS[*]:1:$((COMP_CWORD - 1))}}"
  case "$typed " in
{cases}
  esac
  COMPREPLY=($(compgen -W "$offers" -- "${{COMP_WORDS[COMP_CWORD]}}"))
}}
complete -o default -F _ferry ferry"""
_ZSH = """(( $+functions[compdef] )) || { autoload -U compinit && compinit }
autoload -U +X bashcompinit && bashcompinit"""


@command(
    "completion", Options, example="ferry completion bash > ~/.local/share/bash-completion/completions/ferry"
)
def completion(options: Options) -> None:
    """Print a script that lets the shell complete ferry's commands and flags."""
    load_commands()
    offers: dict[tuple[str, ...], list[str]] = {}
    for words, known in sorted(REGISTRY.items()):
        offers[words] = [
            f"--{flag.name.rstrip('_')}"
            for flag in declared(known.options)
            if not (flag.positional or flag.rest)
        ]
        for depth, word in enumerate(words):
            offers[words[:depth]] = sorted({*offers.get(words[:depth], []), word})

    if options.shell == "zsh":
        print(_ZSH)
    cases = [
        f'    "{" ".join(words)} "{"*" if words in REGISTRY else ""}) offers="{" ".join(choices)}" ;;'
        for words, choices in offers.items()
    ]
    print(_BASH.format(cases="\n".join(cases)))
