"""Reading an old launch script without running it: `script` finds the training command in what the others read."""
