# Changes one field of whichever recipe is set.
data:
  init_args:
    recipe: {flip_p: 0.0}
