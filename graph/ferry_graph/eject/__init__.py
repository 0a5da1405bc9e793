"""Writes a step's typed layers and its recipe as a Flax NNX project. `project.py` has the whole way.

`structure` gathers terms into blocks, `modules` makes classes of them, and `settings` a config. `functions` and
`expressions` write their code, `losses` the loss, and `training` the optimizer.
What is the same in every project lies in `templates/`.
"""
