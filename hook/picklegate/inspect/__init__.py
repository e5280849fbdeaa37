"""`inspect`: what a file holds, and why it gets its verdict."""
