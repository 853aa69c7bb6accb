"""Rules that do nothing."""

def local_java_repository(**_kwargs):
    pass
