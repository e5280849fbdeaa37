"""What a Hugging Face token looks like. `check` warns of it, and `convert` masks it."""

# It may stand anywhere in a text, as in `https://me%3Ahf_...@huggingface.co`. An organisation's
# token used to start with `api_org_`. These are not compiled, since most runs need neither.
TOKEN_IN_TEXT = r"(?:hf|api_org)_[A-Za-z0-9]{30,}"
TOKEN_IN_BYTES = TOKEN_IN_TEXT.encode()
