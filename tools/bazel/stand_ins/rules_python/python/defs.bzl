"""Rules that do nothing."""

def py_binary(**_kwargs):
    pass

def py_library(**_kwargs):
    pass

def py_test(**_kwargs):
    pass

def py_runtime_pair(**_kwargs):
    pass
