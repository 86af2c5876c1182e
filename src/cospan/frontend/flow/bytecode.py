def decompiled(code):
    return None
