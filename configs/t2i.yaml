# A text-conditional generator on the digits that `make data` writes. Its samples go to samples/t2i.png.
seed_everything: 0
trainer:
  devices: 1
  max_epochs: 100
  log_every_n_steps: 10
  logger: {class_path: CSVLogger, init_args: {save_dir: .}}
model:
  class_path: examples.generators.TextToImage
  init_args:
    prompts: [a handwritten two, a handwritten three, a handwritten five, a handwritten seven]
data:
  class_path: wdsmodule.GenericDataModule
  prior_init_args: discard
  init_args:
    train_dir: data/digits/captions.csv
    target_type: t2i
    image_size: 8
    tokenizer: examples.generators.tokenize
    target_dropout: 0.1
    batch_size: 64
    num_workers: 1
