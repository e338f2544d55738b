def is_final(text):
    return not text.startswith("Draft")
