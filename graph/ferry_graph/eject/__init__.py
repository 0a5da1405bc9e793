"""Writes a step's typed layers and its recipe as a Flax NNX project. `project.py` has the whole way.

`structure` gathers terms into blocks, `modules` makes modules of them, and `settings` a config. `classes`, `functions`
and `expressions` write their code, `losses` the loss, `training` the optimizer and `stepping` the step.
What is the same in every project lies in `templates/`.
"""
