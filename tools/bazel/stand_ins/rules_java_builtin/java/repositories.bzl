"""Rules that do nothing."""

def rules_java_dependencies(**_kwargs):
    pass

def rules_java_toolchains(**_kwargs):
    pass
