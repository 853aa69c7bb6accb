"""A repository with one CPython's headers, and nanobind compiled against them."""

_BUILD = """
cc_library(
    name = "nanobind",
    srcs = ["nanobind/src/nb_combined.cpp"],
    hdrs = glob(["nanobind/include/**", "nanobind/ext/**", "python/**"]),
    textual_hdrs = glob(["nanobind/src/*"], exclude = ["nanobind/src/nb_combined.cpp"]),
    copts = ["-w", "-fno-strict-aliasing", "-fvisibility=hidden", "-O1"],
    defines = %r,
    includes = ["nanobind/include", "nanobind/ext/robin_map/include", "python"],
    visibility = ["//visibility:public"],
)
"""

def _ask(ctx, python, expression):
    result = ctx.execute([python, "-I", "-c", "print(%s, end='')" % expression])
    if result.return_code != 0:
        fail("%s failed; run Bazel through ./dev. %s" % (python, result.stderr))
    return result.stdout

def _impl(ctx):
    build_python = ctx.getenv("BUILD_ENV", "") + "/bin/python"
    python = ctx.getenv(ctx.attr.prefix_variable, "") + "/bin/python"
    ctx.symlink(_ask(ctx, build_python, "__import__('nanobind').__path__[0]"), "nanobind")
    ctx.symlink(_ask(ctx, python, "__import__('sysconfig').get_path('include')"), "python")
    ctx.file("BUILD", _BUILD % ctx.attr.defines)

python_headers = repository_rule(
    implementation = _impl,
    attrs = {
        "defines": attr.string_list(doc = "Macros for nanobind and all that uses it."),
        "prefix_variable": attr.string(doc = "The variable that names the Python's environment."),
    },
    local = True,
)
