from __future__ import annotations

from dataclasses import asdict, dataclass

from ferry_core.options import option
from ferry_launch.command import command


@dataclass(frozen=True)
class Options:
    install: bool = option(
        False, "First build the TF 1.15 runtime and download GPT-2 124M, for work offline."
    )
    json: bool = option(False, "Print the findings as JSON.")


@command("doctor", Options, example="ferry doctor --install")
def doctor(options: Options) -> int:
    """Say what is present on this machine, and how to get what is not.

    Exits 1 if something is broken. What is only absent is needed by some commands.
    """
    from ferry import doctor as job
    from ferry_launch import console

    if options.install:
        with console.showing() as emit:
            job.install(emit)
    findings = job.examine()
    if options.json:
        console.print_json([asdict(finding) for finding in findings])
    else:
        for finding in findings:
            print(f"{finding.state:<7} {finding.subject:<16} {finding.detail}")
            if finding.hint:
                print(f"{'':24} -> {finding.hint}")
    return int(any(finding.state == "broken" for finding in findings))
