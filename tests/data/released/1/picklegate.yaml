version: 1
presets: [huggingface]
defaults: true
allow:
  - mymodels.layers.*
  - global: training.arguments.CustomTrainingArguments
    paths: ["données/**/training_args.bin"]
    reason: Écrit par nous.
    expires: 2099-06-30
deny:
  - argparse.Namespace
no-pickle: ["release/**"]
trust:
  - {path: legacy/agent.zip, sha256: "0101010101010101010101010101010101010101010101010101010101010101", reason: Reviewed.}
exclude: ["tests/fixtures/**"]
limits: {depth: 9}
