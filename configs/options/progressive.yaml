# Trains on larger crops from the third epoch on.
trainer:
  callbacks+:
    - class_path: examples.progressive.ProgressiveResizing
      init_args: {sizes: {2: 24}}
