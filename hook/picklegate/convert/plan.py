def would_convert_to(b, c):
    return None
