# Text-to-image on a filtered mixture in buckets of two sizes. `make data` writes the two sets as img2dataset would.
# Samples go to samples/img2dataset.png. For photographs, name your own directories or URLs, and take
# `sizes: [256, 512, 1024]` without `step`.
seed_everything: 0
trainer:
  devices: 1
  max_epochs: 30
  log_every_n_steps: 10
  logger: {class_path: CSVLogger, init_args: {save_dir: .}}
model:
  class_path: examples.generators.TextToImage
  init_args:
    prompts: [handwritten twos, handwritten sevens]
    picture: samples/img2dataset.png
data:
  class_path: wdsmodule.GenericDataModule
  prior_init_args: discard
  init_args:
    train_dir: [data/digits/scraped/small, data/digits/scraped/large]
    train_weights: [3, 1]
    train_filter: ink >= 4.5
    target_type: t2i
    recipe: {name: aspect_buckets, sizes: [16, 32], step: 8}
    tokenizer: examples.generators.tokenize
    target_dropout: 0.1
    batch_size: 32
    num_workers: 1
