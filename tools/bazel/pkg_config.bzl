"""A repository of cc_library targets for libraries that pkg-config knows."""

def _pkg_config(ctx, arguments):
    result = ctx.execute(["pkg-config"] + arguments)
    if result.return_code != 0:
        fail("pkg-config failed; run Bazel through ./dev. " + result.stderr)
    return [word for word in result.stdout.strip().split(" ") if word]

def _impl(ctx):
    rules = []
    for name, modules in ctx.attr.libraries.items():
        # The environment's compiler finds the headers by itself, so only linking is described.
        folders = [flag[2:] for flag in _pkg_config(ctx, ["--libs-only-L"] + modules)]

        # The AWS SDK names a relative one.
        folders = [folder for folder in folders if folder.startswith("/")]
        linkopts = ["-pthread", "-Wl,--as-needed"]
        linkopts += ["-L" + folder for folder in folders]
        linkopts += ["-Wl,-rpath," + folder for folder in folders]
        linkopts += ctx.attr.extra_linkopts.get(name, [])
        linkopts += {flag: None for flag in _pkg_config(ctx, ["--libs-only-l"] + modules)}.keys()
        rules.append("cc_library(name = %r, linkopts = %r, visibility = ['//visibility:public'])" % (name, linkopts))
    ctx.file("BUILD", "\n".join(rules))

pkg_config = repository_rule(
    implementation = _impl,
    attrs = {
        "extra_linkopts": attr.string_list_dict(doc = "Target name to flags that no module lists."),
        "libraries": attr.string_list_dict(doc = "Target name to pkg-config modules."),
    },
    environ = ["PKG_CONFIG_PATH"],
    local = True,
)
