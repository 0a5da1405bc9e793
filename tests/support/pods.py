"""A pod of two processes on this machine."""

import socket


def start(spawn, *words, env=None, cores=2, folders=(None, None)):
    """Run `ferry WORDS...` as each of two hosts with `cores` CPU devices, or without that flag."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        pod = {
            "FERRY_COORDINATOR": f"127.0.0.1:{probe.getsockname()[1]}",
            "FERRY_NUM_HOSTS": "2",
            **(env or {}),
        }
    words = (*words, f"--max_cores={cores}") if cores else words
    return [spawn(*words, env={**pod, "FERRY_HOST_ID": str(host)}, cwd=folders[host]) for host in range(2)]
