"""Which library reads each kind of file, and so which conversion to offer for it."""
