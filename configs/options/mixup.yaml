# Replaces whichever recipe is set.
data:
  init_args:
    recipe: torchvision_v2
