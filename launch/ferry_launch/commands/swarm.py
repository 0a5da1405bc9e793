"""`ferry swarm worker|status|control`."""

from __future__ import annotations

from ferry.gpt2.swarm.options import Control, Status, Worker
from ferry_core.gpt2.swarm import commands
from ferry_launch.command import command


@command("swarm worker", Worker, example="ferry swarm worker --port=8470 --allow_anyone_to_run_code")
def worker(given: Worker) -> None:
    """Stand in for a TPU Node: a TF 1.15 server for --targets, with CPU devices as its cores.

    Prints its target once it listens, and serves until it is stopped.
    """
    from ferry.gpt2.swarm.control import become_server
    from ferry_launch import console

    with console.showing() as emit:
        become_server(given, emit)


@command("swarm status", Status, example="ferry swarm status run1")
def status(given: Status) -> None:
    """Show each member's state, loss and tokens per second."""
    from ferry.gpt2.swarm import control
    from ferry_launch import console

    posted = control.status(given.run)
    if given.json:
        console.print_json(posted)
    else:
        print(f"{'Running' if posted['running'] else 'Stopped'}: " + "\n".join(commands.summary(posted)))


@command("swarm control", Control, example="ferry swarm control run1 learning_rate 3e-5")
def control(given: Control) -> None:
    """Tell a running swarm to save, quit, change its rate, or add or remove members.

    save                        save the member with the most steps
    save_lowest_loss            save the member with the lowest running loss
    quit                        average, save and end
    learning_rate RATE          set the rate, or a schedule's peak
    learning_rate_increase_X    X is 5_percent, 10_percent, 20_percent, 2x, 5x or 10x
    learning_rate_decrease_X    divide by the same factors
    add MEMBER...               a target, or a member that was removed
    remove MEMBER...            by the name that `ferry swarm status` shows
    print_status                write the status to the run's log
    """
    from ferry.gpt2.swarm import control

    print(control.control(given.run, given.command, *given.values))
