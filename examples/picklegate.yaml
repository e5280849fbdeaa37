# A Trainer's training_args.bin names transformers, accelerate and trl classes.
presets: [huggingface]
