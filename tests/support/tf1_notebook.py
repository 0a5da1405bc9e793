"""Runs a notebook's cells on its kernel, as Jupyter would: `PACKAGES NOTEBOOK`. Prints what they print."""

import json
import sys

sys.path.insert(0, sys.argv[1])
from jupyter_client.manager import start_new_kernel

with open(sys.argv[2]) as file:
    notebook = json.load(file)
manager, client = start_new_kernel(300, notebook["metadata"]["kernelspec"]["name"])
try:
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code":
            show = lambda message: print(message["content"].get("text", ""), end="")  # noqa: E731
            reply = client.execute_interactive("".join(cell["source"]), output_hook=show, timeout=300)
            assert reply["content"]["status"] == "ok", reply["content"]
finally:
    manager.shutdown_kernel()
