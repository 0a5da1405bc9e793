"""Go on with any TF1 run from its saved graph. docs/graphs.md is the manual, and `train.py` the way in."""
