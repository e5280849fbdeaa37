from picklegate.core.opcodes.values import open_bytes as open_bytes  # FORWARD
