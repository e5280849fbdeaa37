"""The pickle stream: its opcodes, and what they would make a loader do. Start at machine.py."""
