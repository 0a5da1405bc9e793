"""Cloud TPUs: creating them, running jobs on them, and keeping those jobs alive.

`interface.Cloud` is all that the rest knows of Google Cloud. `tpu_api` implements it with gcloud.
"""
