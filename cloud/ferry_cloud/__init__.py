"""Google Cloud: `tpu` drives gcloud, and `storage` is `gs://`."""
