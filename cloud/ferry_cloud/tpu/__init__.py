"""Cloud TPUs: creating them, running jobs on them, and keeping those jobs alive.

`tpu_api.TpuApi` is all that the rest knows of Google Cloud.
"""
