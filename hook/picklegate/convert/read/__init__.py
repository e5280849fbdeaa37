"""Reading a checkpoint's values and tensors, without torch or numpy."""
